// Everything that a visitor or the agent wrote goes in as text, never as markup.
const kept = JSON.parse(sessionStorage.chat ?? "{}"); // so that a reload keeps the chat
if (kept.conversation) document.body.dataset.conversation = kept.conversation;
const { language, conversation } = document.body.dataset;
const turns = kept.turns ?? []; // the server's replies, each with its note and rating
const say = JSON.parse(document.body.dataset.say);
const thread = document.getElementById("thread");
const form = document.getElementById("ask");
const replies = new Map(); // each reply's element, by event id
const notices = new Map(kept.notices); // by event id; one may arrive before its reply
const POLL_MS = 1000;

function keep() {
  sessionStorage.chat = JSON.stringify({ conversation, turns, notices: [...notices] });
}

// Returns the server's JSON. With a body it is a POST.
async function call(path, body) {
  const url = new URL(path, location);
  url.searchParams.set("lang", language);
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return (await fetch(url, body && post)).json();
}

// Returns a function that posts to a path, one request at a time, so that they keep their order.
function sender(path) {
  let last = Promise.resolve();
  return (body) => (last = last.then(() => call(path, body)).catch(() => ({ error: say.unreachable })));
}
const sendQuestion = sender("ask");
const sendFeedback = sender("feedback");

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function reveal(node) {
  node.scrollIntoView({ block: "nearest" });
}

function message(who, text, ...rest) {
  const speaker = element("span", "unseen", `${say[who]}: `);
  return element("div", `message ${who}`, speaker, element("p", "", text), ...rest);
}

// A reply has at most one notice, which stands right after it.
function drawNotice(eventId) {
  const reply = replies.get(eventId);
  const notice = notices.get(eventId);
  if (!reply) return;
  if (reply.nextElementSibling?.matches(".notice")) reply.nextElementSibling.remove();
  const hasNoLog = reply.matches(".unlogged") || Boolean(notice && !notice.is_delay);
  reply.querySelector(".no-log").hidden = !hasNoLog;
  for (const part of reply.querySelectorAll("a, .feedback")) part.hidden = hasNoLog;
  if (!notice) return;

  const heading = element("strong", "", notice.heading);
  const node = element("div", notice.is_delay ? "notice delayed" : "notice", heading, " ", notice.text);
  if (notice.details) {
    const original = Object.assign(element("p", "", notice.details), { lang: "en" });
    node.append(element("details", "", element("summary", "", say.details), original));
  }
  reply.after(node);
  reveal(node);
}

function setNotice(eventId, notice) {
  if (notice?.cause === notices.get(eventId)?.cause) return;
  if (notice) notices.set(eventId, notice);
  else notices.delete(eventId);
  keep();
  drawNotice(eventId);
}

// A thumb is sent at once. A comment follows as a second note, and the latest note counts.
function feedbackControls(turn) {
  const controls = document.getElementById("feedback").content.firstElementChild.cloneNode(true);
  const thumbs = controls.querySelectorAll(".thumbs button");
  const status = controls.querySelector("[role=status]");
  const commentForm = controls.querySelector("form");

  async function send(rating, comment) {
    status.textContent = "";
    const { error } = await sendFeedback({ event_id: turn.event_id, rating, comment });
    status.textContent = error ?? (comment ? say.commented : say.rated);
    status.classList.toggle("error", Boolean(error));
    if (error) return;
    turn.rating = rating;
    keep();
    for (const thumb of thumbs) thumb.ariaPressed = String(thumb.value === rating);
    commentForm.hidden = Boolean(comment);
    if (comment) {
      commentForm.reset();
      controls.querySelector("[aria-pressed=true]").focus();
    }
    reveal(controls);
  }

  for (const thumb of thumbs) {
    thumb.ariaPressed = String(thumb.value === turn.rating);
    thumb.addEventListener("click", () => {
      // The same thumb again would replace a comment with nothing.
      if (thumb.value === turn.rating) commentForm.hidden = false;
      else send(thumb.value, "");
    });
  }
  commentForm.addEventListener("submit", (event) => {
    event.preventDefault();
    const comment = commentForm.elements.comment.value.trim();
    if (comment) send(turn.rating, comment);
  });
  return controls;
}

async function ask(question, suggestion, note) {
  const waiting = element("div", "message agent waiting", "…");
  waiting.ariaHidden = "true";
  thread.append(message("you", question), waiting);
  reveal(waiting);

  const reply = await sendQuestion({ question, suggestion, conversation_id: conversation });
  if (reply.error) return waiting.replaceWith(element("p", "notice", reply.error));
  turns.push(Object.assign(reply, { note }));
  if (reply.notice) notices.set(reply.event_id, reply.notice);
  keep();
  drawReply(reply, waiting);
}

function drawReply(reply, place) {
  const link = element("a", "", say.see_log);
  Object.assign(link, { href: `log/${reply.event_id}?lang=${language}`, target: "_blank" });
  const footer = element("div", "audit", link, element("span", "no-log", say.not_logged));
  if (reply.note) footer.append(element("small", "", reply.note));
  const node = message("agent", reply.answer, footer, feedbackControls(reply));
  node.classList.toggle("unlogged", !reply.has_log);
  place.replaceWith(node);
  replies.set(reply.event_id, node);
  reveal(node);
  drawNotice(reply.event_id);
}

async function poll() {
  try {
    if (!replies.size) return;
    for (const failure of await call(`failures?conversation_id=${conversation}`)) {
      setNotice(failure.event_id, failure.notice);
    }
    for (const [eventId, { cause }] of notices) {
      if (cause === "conflict") continue; // final: the log with this id is another run's
      const status = await call(`status/${eventId}`);
      if (status.state !== "unknown") setNotice(eventId, status.notice);
    }
  } catch {
    // The chat is unavailable. The next question says so.
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const question = form.elements.question.value.trim();
  form.reset();
  if (question) ask(question);
});
for (const button of document.querySelectorAll(".suggestions button")) {
  button.addEventListener("click", () => ask(button.value, button.name, button.dataset.note));
}
document.getElementById("new-chat").addEventListener("click", () => sessionStorage.removeItem("chat"));
for (const turn of turns) {
  thread.append(message("you", turn.question), "");
  drawReply(turn, thread.lastChild);
}
poll();
