import { get, send, session } from "../api.js";
import { ask, form } from "../dialog.js";
import { button, card, field, h, put, select, table } from "../dom.js";
import { badge, time, words } from "../format.js";

const ROLES = [
  ["viewer", "Viewer: sees cases"],
  ["reviewer", "Reviewer: also decides"],
  ["admin", "Admin: also manages users and records"],
];

const password = (name, attributes) =>
  h("input", {
    name,
    type: "password",
    autocomplete: "new-password",
    maxlength: 256,
    required: true,
    ...attributes,
  });

export async function accountPage() {
  const { name, role, expires } = session.me;
  const done = h("p", { role: "status" });
  async function change({ again, ...passwords }) {
    put(done);
    if (again !== passwords.new) throw new Error("The two new passwords differ.");
    await send("/password", passwords);
    fields.reset();
    put(done, badge("good", "Your password was changed"));
  }
  const fields = form(
    change,
    h("input", { autocomplete: "username", value: name, hidden: true }),
    field("Current password", password("old", { autocomplete: "current-password" })),
    field("New password", password("new")),
    field("New password again", password("again")),
    h("div.buttons", h("button.primary", "Change password")),
  );
  return h(
    "div.page.slim",
    h("h1", name),
    h("p.whose", words(role), expires && `. This session ends by ${time(expires)}.`),
    card("Password", fields, done),
  );
}

export async function usersPage({ reload }) {
  const users = await get("/users");
  const save = (user) => send("/users", user).then(reload);
  const add = () =>
    ask({
      title: "Add a user",
      label: "Add",
      body: [
        field("Name", h("input", { name: "name", required: true, maxlength: 200, autocomplete: "off" })),
        field("Role", select({ name: "role" }, ROLES, "viewer")),
        field("Password", password("password")),
      ],
      act(user) {
        // The same request changes a user who exists.
        const taken = users.some(({ name }) => name.toLowerCase() === user.name.trim().toLowerCase());
        if (taken) throw new Error("There is already a user of that name.");
        return save(user);
      },
    });
  const edit = ({ name, role, disabled }) =>
    ask({
      title: `Change ${name}`,
      label: "Save",
      body: [
        field("Role", select({ name: "role" }, ROLES, role)),
        field(
          "New password",
          password("password", { required: false }),
          "Leave it empty to keep the present one.",
        ),
        h("label.choice", h("input", { type: "checkbox", name: "disabled", checked: disabled }), "Disabled"),
      ],
      act: (typed) =>
        save({ name, role: typed.role, password: typed.password || null, disabled: "disabled" in typed }),
    });
  const columns = [
    ["Name", (user) => user.name],
    ["Role", (user) => words(user.role)],
    ["State", (user) => (user.disabled ? badge("idle", "Disabled") : badge("good", "Enabled"))],
    ["API tokens", (user) => user.tokens.join(", ") || "–"],
    ["", (user) => button("Change", () => edit(user)), "tight"],
  ];
  return h(
    "div.page.narrow",
    h("div.bar", h("h1", "Users"), h("span.spacer"), button("Add a user", add, "primary")),
    table(columns, users),
    h("p.notice", "API tokens are made and revoked on the server, with ", h("code", "couchside users"), "."),
  );
}
