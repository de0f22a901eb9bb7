// Requests to the server. A failure is an Error with a message for the user, and may have the protocol's `code`.

const $ = id => document.getElementById(id);
const UNREACHABLE = "The server cannot be reached. It may have stopped or be restarting. Your conversation is kept.";
const CUT_OFF = "The connection to the server was lost before the reply was complete. Your conversation is kept.";

const failure = (message, code) => Object.assign(new Error(message), { code });

async function ask(path, body, signal) {
  const key = $("key").value, bytes = String.fromCharCode(...new TextEncoder().encode(key));  // A header holds bytes.
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${bytes}` };
  const request = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const reply = await fetch(path, request).catch(error => {
    throw error.name === "AbortError" ? error : failure(UNREACHABLE);
  });
  if (reply.ok) return reply;
  if (reply.status === 401) {
    throw failure(key ? "The API key is wrong." : "The server needs its API key. Enter it below.", "invalid_api_key");
  }
  const { error } = await reply.json().catch(() => ({}));  // A proxy may have answered in the server's place.
  throw failure(error?.message ?? error ?? `The server answered with status ${reply.status}.`, error?.code);
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ;) {
    const { done, value } = await reader.read().catch(error => {
      throw error.name === "AbortError" ? error : failure(CUT_OFF);
    });
    if (done) throw failure(CUT_OFF);
    const parts = (pending + value).split("\n\n");
    pending = parts.pop();
    for (const part of parts) {
      if (part === "data: [DONE]") return;
      const event = JSON.parse(part.slice("data: ".length));
      if (event.error) throw failure(`The reply was cut off: ${event.error.message}.`);
      yield event;
    }
  }
}
