import { address, get } from "../api.js";
import { h, link, put, table } from "../dom.js";
import { patientLink } from "../format.js";

const LIMIT = 100;
const COLUMNS = [
  ["Name", patientLink],
  ["ID", (patient) => patient.dicom_id],
  ["", (patient) => link(address("#/queue", { list: "all", q: patient.dicom_id }), "Cases"), "tight"],
];

export async function patientsPage() {
  const rows = h("div");
  const search = h("input", {
    type: "search",
    placeholder: "Name or ID",
    "aria-label": "Search",
    maxlength: 200,
    autofocus: true,
  });
  search.oninput = async () => {
    const q = search.value;
    const found = await get("/patients", { q, limit: LIMIT });
    if (q !== search.value) return;
    const more = found.length === LIMIT && h("p.notice", `These are the newest ${LIMIT}. Search for others.`);
    put(rows, table(COLUMNS, found, "No patient was found."), more);
  };
  await search.oninput();
  return h("div.page.narrow", h("div.bar", h("h1", "Patients"), h("span.spacer"), search), rows);
}
