// Everything that a visitor or the agent wrote goes in as text, never as markup.
const { language, conversation } = document.body.dataset;
const say = JSON.parse(document.body.dataset.say);
const thread = document.getElementById("thread");
const form = document.querySelector("form");
const replies = new Map(); // by event id
const POLL_MS = 1000;
let work = Promise.resolve();

// One thing at a time, so that a notice never overtakes its reply.
const inTurn = (task) => (work = work.then(task, task));

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function show(node, after = thread.lastElementChild) {
  after.after(node);
  node.scrollIntoView({ block: "nearest" });
  return node;
}

function message(who, text, ...rest) {
  const speaker = element("span", "unseen", `${say[who]}: `);
  return element("div", `message ${who}`, speaker, element("p", "", text), ...rest);
}

function notify({ event_id, error, will_retry }) {
  const reply = replies.get(event_id);
  if (!will_retry) reply?.querySelector("a")?.replaceWith(element("span", "no-log", say.not_logged));
  const heading = element("strong", "", will_retry ? say.audit_delayed : say.audit_failed);
  const cause = Object.assign(element("span", "", error), { lang: "en" });
  show(element("p", will_retry ? "notice delayed" : "notice", heading, " ", cause), reply);
}

async function ask(question, suggestion, note) {
  show(message("you", question));
  const waiting = show(element("div", "message agent waiting", "…"));
  waiting.ariaHidden = "true";
  let reply;
  try {
    const response = await fetch(`ask?lang=${language}`, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ question, suggestion, conversation_id: conversation }),
    });
    reply = await response.json();
  } catch {
    reply = { error: say.unreachable };
  }
  waiting.remove();
  if (reply.error) return show(element("p", "notice", reply.error));

  const link = element("a", "", say.see_log);
  Object.assign(link, { href: `log/${reply.event_id}?lang=${language}`, target: "_blank" });
  const footer = element("div", "audit", link, note ? element("small", "", note) : "");
  replies.set(reply.event_id, show(message("agent", reply.answer, footer)));
  if (reply.audit_error) notify({ event_id: reply.event_id, error: reply.audit_error });
}

async function poll() {
  try {
    if (!replies.size) return;
    const response = await fetch(`failures?conversation_id=${conversation}`);
    (await response.json()).forEach(notify);
  } catch {
    // The chat is away. The next question says so.
  } finally {
    setTimeout(() => inTurn(poll), POLL_MS);
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const question = form.elements.question.value.trim();
  form.reset();
  if (question) inTurn(() => ask(question));
});
for (const button of document.querySelectorAll(".suggestions button")) {
  button.addEventListener("click", () => inTurn(() => ask(button.value, button.name, button.dataset.note)));
}
poll();
