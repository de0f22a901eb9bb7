// The page's behaviour. A turn is { role, content, reasoning, isChat, node }.

const $ = id => document.getElementById(id);
const UNREACHABLE = "The server cannot be reached. It may have stopped or be restarting. Your conversation is kept.";
const CUT_OFF = "The connection to the server was lost before the reply was complete. Your conversation is kept.";
let turns = [], running = null;

async function ask(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${$("key").value}` };
  const reply = await fetch(path, { headers, ...options }).catch(error => {
    throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
  });
  if (reply.ok) return reply;
  if (reply.status === 401) {
    $("keyField").hidden = false;
    throw new Error("The server needs its API key. Enter it below.");
  }
  const { error } = await reply.json().catch(() => ({}));  // A proxy may have answered in the server's place.
  throw new Error(error?.message ?? error ?? `The server answered with status ${reply.status}.`);
}

async function describeServer() {
  clearTimeout(describeServer.timer);
  try {
    const info = await (await ask("info")).json();
    $("serving").textContent = info.cannot_generate
      ?? `${info.model_dtype} weights · ${info.kernels} · ${info.max_total_tokens} tokens of context`;
    $("verdict").textContent = info.module
      ? `Verdict: ${info.module.verdict} · ${info.module.file} · sha256 ${info.module.sha256.slice(0, 12)}`
      : "Served from a checkpoint: no dump was verified";
    if (info.cannot_generate) return;
    if (!info.has_chat_template) $("mode").value = "completion";
    const { data } = await (await ask("v1/models")).json();
    $("model").replaceChildren(...data.filter(({ task }) => task === "generate").map(({ id }) => new Option(id, id)));
  } catch (error) {
    $("serving").textContent = error.message;
    if ($("keyField").hidden || $("key").value) describeServer.timer = setTimeout(describeServer, 2000);
  }
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ;) {
    const { done, value } = await reader.read().catch(error => {
      throw error.name === "AbortError" ? error : new Error(CUT_OFF);
    });
    if (done) throw new Error(CUT_OFF);
    const parts = (pending + value).split("\n\n");
    pending = parts.pop();
    for (const part of parts) {
      if (part === "data: [DONE]") return;
      const event = JSON.parse(part.slice("data: ".length));
      if (event.error) throw new Error(`The reply was cut off: ${event.error.message}.`);
      yield event;
    }
  }
}

// Follows the end of the log, unless the user has scrolled away from it.
function keepingEndInView(change) {
  const log = $("log"), wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

function showProblem(text) {
  keepingEndInView(() => {
    $("problemText").textContent = text;
    $("problem").hidden = !text;
  });
}

function addTurn(role, content, isChat) {
  const turn = { role, content, reasoning: "", isChat };
  const actions = element("div", { className: "actions" }, copyButton(() => turn.content));
  if (role === "assistant") {
    actions.append(element("button", { type: "button", className: "regenerate", onclick: regenerate }, "Regenerate"));
  }
  const thinking = element("details", { className: "thinking" }, element("summary", {}, "Thinking"), element("div"));
  turn.node = element("article", { className: role }, thinking, element("div"), actions);
  turns.push(turn);
  $("log").append(turn.node);
  draw(turn);
  $("log").scrollTop = $("log").scrollHeight;
  return turn;
}

function draw(turn) {
  const [thinking, body] = turn.node.children, isMarkdown = turn.role === "assistant" && turn.isChat;
  keepingEndInView(() => {
    thinking.hidden = !turn.reasoning;
    thinking.lastChild.textContent = turn.reasoning;
    body.className = isMarkdown ? "body" : "body plain";
    body.replaceChildren(...isMarkdown ? markdown(turn.content) : [turn.content]);
  });
}

function checkFields() {
  const wrong = [$("temperature"), $("tokens")].filter(field => {
    $(`${field.id}Problem`).hidden = field.validity.valid;
    field.ariaInvalid = !field.validity.valid;
    return !field.validity.valid;
  });
  return wrong[0];
}

function requestFor(question) {
  const settings = {
    model: $("model").value,
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("tokens").valueAsNumber || -1,
    stream: true,
  };
  if (!question.isChat) return ["v1/completions", { ...settings, prompt: question.content }];
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const history = turns.filter(turn => turn.isChat).map(({ role, content }) => ({ role, content }));
  return ["v1/chat/completions", { ...settings, messages: [...system, ...history] }];
}

async function readAnswer(reply, answer) {
  let count = 0, first, frame;
  answer.node.ariaBusy = true;
  try {
    for await (const { choices: [choice] } of events(reply)) {
      answer.content += choice.text ?? choice.delta.content ?? "";
      answer.reasoning += choice.delta?.reasoning_content ?? "";
      first ??= performance.now();
      const speed = count++ ? ` · ${(1000 * (count - 1) / (performance.now() - first || 1)).toFixed(0)} tokens/s` : "";
      $("speed").textContent = `${count} tokens${speed}${choice.finish_reason === "length" ? " · reached the limit" : ""}`;
      frame ||= requestAnimationFrame(() => { frame = 0; draw(answer); });
    }
  } finally {
    cancelAnimationFrame(frame);
    keepingEndInView(() => { answer.node.ariaBusy = null; });
    draw(answer);
  }
}

// Answers the last question. An earlier answer to it stays until the server has accepted the request.
async function regenerate() {
  const wrongField = checkFields();
  if (running || wrongField) return wrongField?.focus();
  const earlier = turns.at(-1).role === "assistant" ? turns.pop() : null, question = turns.at(-1);
  const [path, body] = requestFor(question);
  if (earlier) turns.push(earlier);
  running = new AbortController();
  $("send").textContent = "Stop";
  showProblem("");
  try {
    const reply = await ask(path, { method: "POST", body: JSON.stringify(body), signal: running.signal });
    if (earlier) turns.pop().node.remove();
    await readAnswer(reply, addTurn("assistant", "", question.isChat));
  } catch (error) {
    if (error.name !== "AbortError") showProblem(error.message);
  }
  running = null;
  $("send").textContent = "Send";
}

$("form").onsubmit = event => {
  event.preventDefault();
  if (running) return running.abort();
  const wrongField = checkFields();
  if (wrongField || !$("prompt").value.trim()) return wrongField?.focus();
  // A question that got no answer stays on the page, but is not sent again: templates want the roles to alternate.
  if (turns.at(-1)?.role === "user") turns.pop();
  addTurn("user", $("prompt").value, $("mode").value === "chat");
  $("prompt").value = "";
  regenerate();
};
$("prompt").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("form").requestSubmit();
};
$("clear").onclick = () => {
  running?.abort();
  turns = [];
  $("log").replaceChildren();
  $("speed").textContent = "";
  showProblem("");
  $("prompt").focus();
};
$("retry").onclick = regenerate;
$("temperature").oninput = $("tokens").oninput = checkFields;
$("key").onchange = describeServer;
describeServer();
