// One message on the page.

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function copyButton(getText) {
  const button = element("button", { type: "button" }, "Copy");
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(getText());
    } catch {  // Pages on plain HTTP, other than localhost, have no clipboard API.
      const field = element("textarea", { value: getText() });
      document.body.append(field);
      field.select();
      document.execCommand("copy");
      field.remove();
    }
    button.textContent = "Copied";
    setTimeout(() => { button.textContent = "Copy"; }, 1500);
  };
  return button;
}

// Follows the end of the log, unless the user has scrolled away from it.
function keepingEndInView(change) {
  const log = $("log"), wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

class Turn {
  #thinking = element("details", { className: "thinking" }, element("summary", {}, "Thinking"), element("div"));
  #body = element("div", { className: "body" });
  #rest = element("span", { className: "plain" });  // The text that has not been formatted yet.
  #note = element("small", { className: "unanswered", hidden: true }, "Not answered. The model will not see this message.");
  #formatted = "";
  #isFormatting = false;

  constructor({ role, content = "", reasoning = "", isChat }, answerAgain) {
    Object.assign(this, { role, content, reasoning, isChat });
    const label = role === "assistant" ? "Regenerate" : "Send again";
    const again = element("button", { type: "button", className: "again", onclick: answerAgain }, label);
    const actions = element("div", { className: "actions" }, copyButton(() => this.content), again, this.#note);
    this.#body.append(this.#rest);
    this.node = element("article", { className: role }, this.#thinking, this.#body, actions);
    this.draw();
  }

  toJSON() {
    const { role, content, reasoning, isChat } = this;
    return { role, content, reasoning, isChat };
  }

  markUnanswered(isUnanswered) {
    this.node.classList.toggle("failed", isUnanswered);
    this.#note.hidden = !isUnanswered;
  }

  draw() {
    keepingEndInView(() => {
      this.#thinking.hidden = !this.reasoning;
      this.#thinking.lastChild.textContent = this.reasoning;
      this.#drawRest();
    });
    this.format();
  }

  // Has the server turn the answer's Markdown into HTML. If that fails, the text stays as it was written.
  async format() {
    if (this.#isFormatting || this.role !== "assistant" || !this.isChat) return;
    this.#isFormatting = true;
    try {
      while (this.#formatted !== this.content) {
        const text = this.content, start = performance.now();
        this.#show(await (await ask("playground/markdown", { text })).json(), text);
        // While the model writes, formatting must take little of the server's time.
        const pause = Math.min(2000, Math.max(200, 20 * (performance.now() - start)));
        if (this.node.ariaBusy) await new Promise(resolve => setTimeout(resolve, pause));
      }
    } catch {
      // It is tried again when the server next answers.
    }
    this.#isFormatting = false;
  }

  #show({ html }, text) {
    keepingEndInView(() => {
      this.#body.innerHTML = html;
      for (const block of this.#body.querySelectorAll(".code")) {
        block.firstChild.append(copyButton(() => block.lastChild.textContent));
      }
      const last = [...this.#body.querySelectorAll("p, li, td, h1, h2, h3, h4, h5, h6, pre code")].at(-1);
      (last ?? this.#body).append(this.#rest);
      this.#formatted = text;
      this.#drawRest();
    });
  }

  #drawRest() {
    // Markdown drops the spaces at its end, which the next word needs.
    const isBehind = this.#formatted !== this.content;
    this.#rest.textContent = isBehind ? this.content.slice(this.#formatted.trimEnd().length) : "";
  }
}
