// Pointing at a sentence lights up its passages, and the other way round. A click holds the pair.
const pane = document.querySelector(".sources");
const exchange = document.querySelector(".exchange");
const line = document.querySelector(".thread-line");
const calm = matchMedia("(prefers-reduced-motion: reduce)");
const all = (selector) => [...document.querySelectorAll(selector)];
const sideBySide = () => getComputedStyle(pane).position === "sticky";
let held = null;
let shown = null;
let underPointer = null;

// The sentences that an element stands for, and the passage that matters most to it.
function pairOf(element) {
  const passage = element.closest(".passage") ?? element.closest(".brief")?.querySelector(".passage");
  if (passage) return { sentences: passage.dataset.sentences.split(" "), passage, fromSource: true };
  const number = element.closest("[data-sentence]")?.dataset.sentence;
  if (!number) return null;
  const link = element.closest("a:not(.outside)") ?? document.querySelector(`#sentence-${number} a, a[data-sentence="${number}"]`);
  const target = link && document.getElementById(link.hash.slice(1));
  return { sentences: [number], passage: target, inPane: pane.contains(element) };
}

function show(pair) {
  shown = pair;
  for (const element of all(".active")) element.classList.remove("active", "doubted");
  for (const number of pair?.sentences ?? []) {
    const doubted = isDoubted(number);
    for (const piece of all(`[data-sentence="${number}"]`)) piece.classList.add("active");
    for (const passage of pair.fromSource ? [pair.passage] : all(`[data-sentences~="${number}"]`)) {
      passage.classList.add("active");
      passage.classList.toggle("doubted", pair.fromSource ? pair.sentences.every(isDoubted) : doubted);
      if (!doubted) passage.closest(".card")?.classList.add("active");
    }
  }
  drawLine();
}

// A sentence's marks, or else the first link that quotes a passage.
function pointerTo(number, within = document) {
  return within.querySelector(`#sentence-${number}`) ?? within.querySelector(`a[data-sentence="${number}"]`);
}

function isDoubted(number) {
  return Boolean(document.querySelector(`.sentence.flag[data-sentence="${number}"]`));
}

// Side by side only the pane moves, so the sentence stays under the pointer.
function reveal({ passage, fromSource, inPane, sentences }, clicked) {
  if (inPane && !clicked) return; // scrolling would take an argument from under the pointer
  const behavior = calm.matches ? "auto" : "smooth";
  if (fromSource) {
    const block = sideBySide() ? "nearest" : "center";
    if (clicked) pointerTo(sentences[0])?.scrollIntoView({ behavior, block });
  } else if (passage && sideBySide() && pane.contains(passage)) {
    const box = passage.getBoundingClientRect();
    const [top, bottom] = visibleRange();
    if (box.top > top + 40 && box.bottom < bottom - 24) return;
    pane.scrollBy({ top: box.top - top - Math.max((bottom - top - box.height) / 2, 40), behavior });
  } else if (clicked) {
    passage?.scrollIntoView({ behavior, block: sideBySide() ? "nearest" : "center" });
  }
}

function visibleRange() {
  const box = pane.getBoundingClientRect();
  return [Math.max(box.top, 0), Math.min(box.bottom, innerHeight)];
}

// The pane ends where the window does, so that any passage can be brought into sight.
function fitPane() {
  pane.style.setProperty("--above", `${Math.min(visibleRange()[0], innerHeight / 2)}px`);
  drawLine();
}

function drawLine() {
  const card = shown?.passage?.closest(".card");
  const marks = card && !shown.inPane && pointerTo(shown.sentences[0], exchange);
  const middle = (element) => {
    const box = element.getClientRects()[0];
    return box && box.top + Math.min(box.height / 2, 28);
  };
  const [top, bottom] = visibleRange();
  const y2 = marks && middle(shown.passage);
  const visible = Boolean(marks) && marks.checkVisibility() && y2 > top && y2 < bottom;
  line.toggleAttribute("hidden", !visible);
  if (!visible) return;
  const [x1, y1] = [exchange.getBoundingClientRect().right, middle(marks)];
  const x2 = card.getBoundingClientRect().left;
  const bend = (x1 + x2) / 2;
  const [path, ...dots] = line.children;
  line.classList.toggle("doubted", isDoubted(shown.sentences[0]));
  path.setAttribute("d", `M${x1} ${y1}C${bend} ${y1} ${bend} ${y2} ${x2} ${y2}`);
  dots[0].setAttribute("transform", `translate(${x1} ${y1})`);
  dots[1].setAttribute("transform", `translate(${x2} ${y2})`);
}

function point({ target }) {
  const pair = pairOf(target);
  if (!pair && shown === held) return;
  show(pair ?? held);
  if (pair) reveal(pair, false);
}

// Holds the pair of the sentence that a finding or a link has led to.
function hold(element) {
  element?.closest("details")?.setAttribute("open", "");
  held = element && pairOf(element);
  show(held);
  if (held) reveal(held, false);
}

// Not mouseover, which a resting pointer also fires and which would undo the keyboard's choice.
document.addEventListener("mousemove", (event) => {
  if (event.target !== underPointer && !held) point(event);
  underPointer = event.target;
});
document.addEventListener("focusin", point);
document.addEventListener("click", (event) => {
  if (event.ctrlKey || event.metaKey || !getSelection().isCollapsed) return;
  const linked = event.target.closest(".findings a, .reasons a");
  if (linked) return hold(document.getElementById(linked.hash.slice(1)));
  held = pairOf(event.target);
  show(held);
  if (!held || event.target.closest(".outside")) return;
  event.preventDefault();
  // In one column the page jumps, and Back must undo that jump rather than leave the run.
  if (!sideBySide() && (held.passage || held.fromSource)) history.pushState(null, "");
  reveal(held, true);
});
document.addEventListener("keydown", ({ key }) => key === "Escape" && show((held = null)));
pane.addEventListener("scroll", drawLine);
addEventListener("scroll", fitPane);
addEventListener("resize", fitPane);
fitPane();
hold(document.querySelector("[autofocus]") ?? document.getElementById(location.hash.slice(1)));

const turns = document.querySelector(".turns");
const current = turns?.querySelector("[aria-current]");
if (current) turns.scrollTop = current.offsetTop - turns.offsetTop - turns.clientHeight / 2;

// While going through a list, one key gives a verdict or moves on. Escape leaves the note.
document.querySelector(".queue .keys")?.removeAttribute("hidden");
document.addEventListener("keydown", (event) => {
  if (event.repeat || event.isComposing || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("textarea")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const control = all("[data-key]").find(({ dataset }) => dataset.key === event.key.toLowerCase());
  if (!control) return;
  event.preventDefault();
  control.focus();
  control.click();
});

// A note is never lost in silence. The tab holds a sent one until the next run's page, in case
// the sign-in had ended, and asks before leaving one that was not sent.
const form = document.querySelector("form.review");
try {
  const [owner, text] = JSON.parse(sessionStorage.getItem("audit_draft")) ?? [];
  sessionStorage.removeItem("audit_draft");
  const isUnsent = new URLSearchParams(location.search).has("unsent");
  if (form && isUnsent && owner === form.dataset.draft) form.note.value = text;
} catch {
  // The browser allows no storage. The page still says that the review was not kept.
}
let isSent = false;
form?.addEventListener("submit", () => {
  isSent = true;
  sessionStorage.setItem("audit_draft", JSON.stringify([form.dataset.draft, form.note.value]));
});
addEventListener("beforeunload", (event) => !isSent && form?.note.value.trim() && event.preventDefault());
