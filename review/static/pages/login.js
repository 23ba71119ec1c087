import { send, session } from "../api.js";
import { form } from "../dialog.js";
import { field, h } from "../dom.js";

export async function loginPage({ query: { token }, reload }) {
  // The token must not stay in the history, and there is no login page to come back to.
  if (location.hash.startsWith("#/login")) history.replaceState(null, "", "#/queue");
  const logIn = async (credentials) => void (session.me = await send("/login", credentials));
  const refusal = token && (await logIn({ token }).catch((error) => error.message));
  if (session.me) return reload();
  const remark = refusal || (session.ended && "Your session has ended.");
  return h(
    "div.login",
    h("h1.brand", h("img", { src: "/static/icon.svg", alt: "" }), "Couchside"),
    remark && h("p.banner.warn", remark),
    form(
      (typed) => logIn(typed).then(reload),
      field("Name", h("input", { name: "name", autocomplete: "username", required: true, autofocus: true })),
      field(
        "Password",
        h("input", { name: "password", type: "password", autocomplete: "current-password", required: true }),
      ),
      h("button.primary", "Log in"),
    ),
    h("p.notice", "Research software. An administrator adds users with ", h("code", "couchside users"), "."),
  );
}
