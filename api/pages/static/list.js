// The filters apply as they change, and a notice tells of runs that arrive meanwhile.
const ASK_EVERY_MS = 5000;
const form = document.querySelector(".filters");
const arrivals = document.querySelector(".arrivals");

form?.addEventListener("change", ({ target }) => {
  if (target.matches("select, [type=checkbox]")) form.requestSubmit();
});
form?.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
  const isUsualZone = formData.get("tz") === Intl.DateTimeFormat().resolvedOptions().timeZone;
  if (isUsualZone && !formData.has("since") && !formData.has("until")) formData.delete("tz");
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || !form || event.target.matches("input, select")) return;
  event.preventDefault();
  form.elements.q.select();
  form.elements.q.focus();
});

async function askForArrivals() {
  if (!document.hidden) {
    const reply = await fetch(arrivals.dataset.ask, { redirect: "manual" }).catch(() => null);
    if (reply?.type === "opaqueredirect") return; // signed out
    const text = reply?.ok ? (await reply.text().catch(() => "")).trim() : "";
    const link = arrivals.querySelector("a");
    if (text && link.textContent !== text) Object.assign(link, { textContent: text, hidden: false });
  }
  setTimeout(askForArrivals, ASK_EVERY_MS);
}

if (arrivals) setTimeout(askForArrivals, ASK_EVERY_MS);
