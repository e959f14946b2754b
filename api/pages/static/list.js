// The filters apply as they change, and the page keeps up with new runs and with the queue.
const ASK_EVERY_MS = 5000;
const form = document.querySelector(".filters, form.narrow");
const arrivals = document.querySelector(".arrivals");

// A key changes a closed dropdown or a date at each step, so there only Enter applies it.
let isKeyDown = false;
form?.addEventListener("keydown", ({ key, target }) => {
  isKeyDown = !["Enter", " ", "Tab"].includes(key);
  if (key === "Enter" && target.matches("select") && target.dataset.waiting) form.requestSubmit();
});
for (const type of ["keyup", "pointerdown"]) addEventListener(type, () => (isKeyDown = false));
form?.addEventListener("change", ({ target }) => {
  if (!target.matches("select, [type=checkbox], [type=date]")) return;
  if (isKeyDown) target.dataset.waiting = "yes";
  else form.requestSubmit();
});
form?.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
  const isUsualZone = formData.get("tz") === Intl.DateTimeFormat().resolvedOptions().timeZone;
  if (isUsualZone && !formData.has("since") && !formData.has("until")) formData.delete("tz");
});
// After Back, a browser puts back what was entered, which these rows do not match.
addEventListener("pageshow", ({ persisted }) => persisted && form?.reset());

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || !form?.elements.q || event.target.matches("input, select")) return;
  event.preventDefault();
  form.elements.q.select();
  form.elements.q.focus();
});

function showNews(html) {
  const news = new DOMParser().parseFromString(html, "text/html");
  const [banners, latest] = [document, news].map((page) => page.getElementById("banners"));
  if (banners.textContent !== latest.textContent) banners.replaceWith(latest);
  const text = news.getElementById("arrivals").textContent;
  const link = arrivals.querySelector("a");
  if (text && link.textContent !== text) Object.assign(link, { textContent: text, hidden: false });
}

async function askForNews() {
  if (!document.hidden) {
    const reply = await fetch(arrivals.dataset.ask, { redirect: "manual" }).catch(() => null);
    const html = reply?.ok ? await reply.text().catch(() => "") : "";
    document.getElementById("stale").hidden = Boolean(html);
    if (reply?.type === "opaqueredirect") return; // signed out
    if (html) showNews(html);
  }
  setTimeout(askForNews, ASK_EVERY_MS);
}

// A slow count arrives after its rows.
async function showFigures(waiting) {
  const reply = await fetch(waiting.dataset.count, { redirect: "manual" }).catch(() => null);
  if (!reply?.ok) return;
  const figures = new DOMParser().parseFromString(await reply.text(), "text/html");
  const counted = figures.getElementById("counted") ?? figures.body;
  waiting.closest(".heading, #counted").replaceChildren(...counted.children);
  document.getElementById(location.hash.slice(1))?.scrollIntoView();
}

document.querySelectorAll("[data-count]").forEach(showFigures);
if (arrivals) setTimeout(askForNews, ASK_EVERY_MS);
