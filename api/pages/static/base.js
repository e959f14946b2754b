// What every page shares: the reader's time zone, and the buttons that need a script.
const root = document.documentElement;

// The server draws every time, day, figure and link in one zone. If it did not know ours, ask again.
function adoptZone() {
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const cookie = `audit_tz=${encodeURIComponent(zone)}`;
  const isKept = () => document.cookie.split("; ").includes(cookie);
  const isNew = !isKept() && zone !== root.dataset.zone;
  document.cookie = `${cookie}; path=${root.dataset.root}; max-age=31536000; samesite=lax`;
  if (isNew && isKept() && document.querySelector(".zone, time, [name=tz]")) location.reload();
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
