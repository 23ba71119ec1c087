import { get } from "./api.js";
import { h } from "./dom.js";

const GENERAL = "Scores are estimates, not an approval.";

/** What the scores are worth, for a page of many cases: the words of the newest one with a score. */
export function notice(caseId) {
  const line = h("p.notice", GENERAL);
  newest(caseId).then((text) => (line.textContent = text ?? GENERAL), console.warn);
  return line;
}

async function newest(caseId) {
  caseId ??= (await get("/cases", { list: "all" })).cases.find((each) => each.lowest_bound != null)?.id;
  return caseId && (await get(`/cases/${caseId}`)).notice;
}
