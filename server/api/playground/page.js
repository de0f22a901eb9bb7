// The page's behaviour: the conversation, its settings, and what the server has.

const FIELDS = ["system", "prompt", "mode", "temperature", "tokens", "key"];
const POLL_MS = 3000;
let turns = [], running = null, problem = null, models = [], wantedModel = "";

function save() {
  const fields = Object.fromEntries(FIELDS.map(id => [id, $(id).value]));
  try {
    sessionStorage.hloserve = JSON.stringify({ turns, fields, wantedModel });
  } catch {
    // The browser may forbid storage, or have no room. The page works without it.
  }
}

function restore() {
  try {
    const saved = JSON.parse(sessionStorage.hloserve);
    for (const id of FIELDS) $(id).value = saved.fields[id];
    wantedModel = saved.wantedModel;
    saved.turns.forEach(addTurn);
  } catch {
    // Nothing was saved.
  }
  $("systemField").open = Boolean($("system").value);
  $("keyField").hidden = !$("key").value;
  drawState();
}

function showModel() {
  const model = models.find(({ name }) => name === $("model").value);
  if (!model) return;
  $("serving").textContent = `${model.dtype} weights · ${model.kernels} · ${model.context} tokens of context`;
  $("tokens").max = model.context - 1;
  $("tokensProblem").textContent = `Enter a whole number from 1 to ${model.context - 1}, or nothing.`;
  if (!model.has_chat_template) $("mode").value = "completion";
  checkFields();
}

function showServer(server) {
  if (String(server.models.map(({ name }) => name)) !== String(models.map(({ name }) => name))) {
    const options = server.models.map(({ name }) => new Option(name, name, false, name === wantedModel));
    $("model").replaceChildren(...options.length ? options : [new Option("hloserve", "")]);
  }
  models = server.models;
  $("serving").textContent = server.cannot_generate;
  $("verdict").textContent = server.module
    ? `Verdict: ${server.module.verdict} · ${server.module.file} · sha256 ${server.module.sha256.slice(0, 12)}`
    : "Served from a checkpoint: no dump was verified";
  showModel();
}

function showKey(isRefused) {
  const isWrong = isRefused && Boolean($("key").value);
  if (isRefused) $("keyField").hidden = false;
  $("keyProblem").hidden = !isWrong;
  $("key").ariaInvalid = isWrong;
}

// The server may be restarted with another model, or load an adapter, at any time.
async function watchServer() {
  clearTimeout(watchServer.timer);
  const key = $("key").value;
  let server, error;
  try {
    server = await (await ask("playground/server")).json();
  } catch (caught) {
    error = caught;
  }
  clearTimeout(watchServer.timer);
  if (key !== $("key").value) return watchServer();
  if (!document.hidden) watchServer.timer = setTimeout(watchServer, POLL_MS);
  const isRefused = error?.code === "invalid_api_key";
  showKey(isRefused);
  if (problem?.code === "invalid_api_key" && (server || isRefused)) showProblem(error);
  if (error) return void ($("serving").textContent = error.message);
  showServer(server);
  for (const turn of turns) turn.format();
}

function showProblem(error) {
  problem = error;
  keepingEndInView(() => {
    $("problemText").textContent = error?.message;
    $("problem").hidden = !error;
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

function addTurn(fields) {
  const turn = new Turn(fields, answer);
  turns.push(turn);
  $("log").append(turn.node);
  $("log").scrollTop = $("log").scrollHeight;
  return turn;
}

// A question that got no answer is not sent again with later ones: templates want the roles to alternate.
const isUnanswered = (turn, index) => turn.role === "user" && turns[index + 1]?.role !== "assistant";

function drawState() {
  keepingEndInView(() => turns.forEach((turn, index) => {
    turn.markUnanswered(isUnanswered(turn, index) && !(running && turn === turns.at(-1)));
  }));
  $("send").disabled = Boolean(running);
  $("stop").disabled = !running;
  save();
}

function requestFor(question) {
  const settings = { model: $("model").value, temperature: $("temperature").valueAsNumber, stream: true };
  if (!question.isChat) return ["v1/completions", { ...settings, prompt: question.content }];
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const earlier = turns.slice(0, turns.indexOf(question)).filter((turn, at) => turn.isChat && !isUnanswered(turn, at));
  const messages = [...system, ...earlier, question].map(({ role, content }) => ({ role, content }));
  return ["v1/chat/completions", { ...settings, messages }];
}

// Tokens is a limit, so where the context has less room than that, the answer may take all of the room.
async function askWithinContext(path, body, signal) {
  const limit = $("tokens").valueAsNumber || -1;
  try {
    return await ask(path, { ...body, max_tokens: limit }, signal);
  } catch (error) {
    if (limit < 0 || error.code !== "context_length_exceeded") throw error;
    return ask(path, { ...body, max_tokens: -1 }, signal);
  }
}

async function readAnswer(reply, turn) {
  let count = 0, first, frame;
  turn.node.ariaBusy = true;
  try {
    for await (const { choices: [choice] } of events(reply)) {
      turn.content += choice.text ?? choice.delta.content ?? "";
      turn.reasoning += choice.delta?.reasoning_content ?? "";
      first ??= performance.now();
      const speed = count++ ? ` · ${(1000 * (count - 1) / (performance.now() - first || 1)).toFixed(0)} tokens/s` : "";
      const ending = choice.finish_reason === "length" ? " · reached the limit" : "";
      $("speed").textContent = `${count} ${count > 1 ? "tokens" : "token"}${speed}${ending}`;
      frame ||= requestAnimationFrame(() => { frame = 0; turn.draw(); });
    }
  } finally {
    cancelAnimationFrame(frame);
    keepingEndInView(() => { turn.node.ariaBusy = null; });
    turn.draw();
    if (!count && turns.at(-1) === turn) turns.pop().node.remove();
  }
}

// Answers the last question. An earlier answer to it stays until the server has accepted the request.
async function answer() {
  const wrongField = checkFields();
  if (running || wrongField) return wrongField?.focus();
  const question = turns.findLast(turn => turn.role === "user");
  running = new AbortController();
  showProblem(null);
  drawState();
  try {
    const reply = await askWithinContext(...requestFor(question), running.signal);
    if (turns.at(-1) !== question) turns.pop().node.remove();
    await readAnswer(reply, addTurn({ role: "assistant", isChat: question.isChat }));
  } catch (error) {
    if (error.name !== "AbortError") showProblem(error);
  }
  running = null;
  drawState();
  watchServer();
}

$("form").onsubmit = event => {
  event.preventDefault();
  const wrongField = checkFields();
  if (running || wrongField || !$("prompt").value.trim()) return wrongField?.focus();
  addTurn({ role: "user", content: $("prompt").value, isChat: $("mode").value === "chat" });
  $("prompt").value = "";
  answer();
};
$("prompt").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  running?.abort();
  turns = [];
  $("log").replaceChildren();
  $("speed").textContent = "";
  showProblem(null);
  save();
  $("prompt").focus();
};
$("model").onchange = () => {
  wantedModel = $("model").value;
  showModel();
};
$("retry").onclick = answer;
$("temperature").oninput = $("tokens").oninput = checkFields;
$("key").onchange = document.onvisibilitychange = watchServer;
addEventListener("pagehide", save);
addEventListener("change", save);
restore();
watchServer();
