// What every page shares: the reader's time zone, and the buttons that need a script.
const root = document.documentElement;

function adoptZone() {
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const query = new URLSearchParams(location.search);
  const cookie = `audit_tz=${encodeURIComponent(zone)}`;
  const isNew = !document.cookie.split("; ").includes(cookie);
  document.cookie = `${cookie}; path=${root.dataset.root}; max-age=31536000; samesite=lax`;
  if (!isNew || query.get("tz") || zone === root.dataset.zone) return;
  // The server drew this page before it knew the zone. Dates in a filter need it to read again.
  if (query.get("since") || query.get("until")) {
    query.set("tz", zone);
    location.replace(`?${query}`);
    return;
  }
  const format = new Intl.DateTimeFormat("sv-SE", { dateStyle: "short", timeStyle: "medium" });
  for (const time of document.querySelectorAll("time")) {
    time.textContent = format.format(new Date(time.dateTime)).slice(0, time.textContent.length);
  }
  for (const name of document.querySelectorAll(".zone")) name.textContent = zone;
  for (const field of document.querySelectorAll("input[name=tz]")) field.value = field.defaultValue = zone;
}

async function textToCopy({ copy, url }) {
  if (!url) return document.getElementById(copy).textContent;
  const response = await fetch(url, { redirect: "error" }); // a redirect would be to sign in
  if (!response.ok) throw new Error(response.statusText);
  return response.text();
}

async function writeToClipboard(button) {
  const text = textToCopy(button.dataset);
  if (navigator.clipboard) {
    // Safari allows the write only during the click, so it is given a promise.
    const blob = text.then((value) => new Blob([value], { type: "text/plain" }));
    await Promise.all([blob, navigator.clipboard.write([new ClipboardItem({ "text/plain": blob })])]);
    return;
  }
  // Plain HTTP on another machine has no clipboard API.
  const field = Object.assign(document.createElement("textarea"), { value: await text });
  button.after(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  button.focus();
  if (!isCopied) throw new Error("The browser refused");
}

async function copy(button) {
  const label = button.querySelector("span");
  label.dataset.usual ??= label.textContent;
  try {
    await writeToClipboard(button);
    label.textContent = button.dataset.done;
  } catch {
    label.textContent = button.dataset.failed;
  }
  setTimeout(() => (label.textContent = label.dataset.usual), 1500);
}

adoptZone();
for (const button of document.querySelectorAll("[data-copy], [data-print]")) {
  button.hidden = false;
  button.addEventListener("click", () => ("copy" in button.dataset ? copy(button) : print()));
}
