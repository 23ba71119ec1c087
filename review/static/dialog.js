import { button, h, put } from "./dom.js";

const CONFIRMATIONS = {
  confirm_stale: "This patient was scanned again later that day. Send these older contours all the same.",
  confirm_sent:
    "These contours have already been sent and cannot be recalled. I will warn those who may use them.",
};

export const confirmation = (name) =>
  h("label.banner.warn", h("input", { type: "checkbox", name, required: true }), CONFIRMATIONS[name]);

/** A form that stays as it was typed when `act(values, confirmations)` fails, and says why. */
export function form(act, ...children) {
  const problem = h("div", { role: "alert" });
  const element = h("form", { onsubmit }, children.slice(0, -1), problem, children.at(-1));

  async function onsubmit(event) {
    event.preventDefault();
    if (element.ariaBusy) return;
    element.ariaBusy = true;
    const values = Object.fromEntries(new FormData(element));
    const confirmed = Object.keys(CONFIRMATIONS).filter((name) => name in values);
    try {
      await act(values, Object.fromEntries(confirmed.map((name) => [name, true])));
      put(problem);
    } catch (error) {
      if (error.code in CONFIRMATIONS) problem.before(confirmation(error.code));
      else put(problem, h("p.banner.bad", error.message));
    } finally {
      element.ariaBusy = null;
    }
  }
  return element;
}

export function openDialog(title, ...children) {
  const dialog = h(
    "dialog",
    { "aria-label": title, onclose: () => dialog.remove() },
    h("h2", title),
    children,
  );
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export const closeButton = (label) => button(label, ({ target }) => target.closest("dialog").close());

/** Ask before an act. Enter does it, and Escape does not. */
export function ask({ title, body, label, tone = "primary", act }) {
  const buttons = h("div.buttons", closeButton("Cancel"), h(`button.${tone}`, label));
  const actAndClose = async (...given) => {
    await act(...given);
    dialog.close();
  };
  const dialog = openDialog(title, form(actAndClose, body, buttons));
  (dialog.querySelector("[required], [autofocus]") ?? buttons.lastChild).focus();
}
