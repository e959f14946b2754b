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

async function copy(button) {
  const source = document.getElementById(button.dataset.copy);
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(source.textContent);
  } else {
    // Plain HTTP on another machine has no clipboard API.
    const field = Object.assign(document.createElement("textarea"), { value: source.textContent });
    button.after(field);
    field.select();
    document.execCommand("copy");
    field.remove();
    button.focus();
  }
  const label = button.querySelector("span");
  label.dataset.usual ??= label.textContent;
  label.textContent = button.dataset.done;
  setTimeout(() => (label.textContent = label.dataset.usual), 1500);
}

adoptZone();
for (const button of document.querySelectorAll("[data-copy], [data-print]")) {
  button.hidden = false;
  button.addEventListener("click", () => (button.dataset.copy ? copy(button) : print()));
}
