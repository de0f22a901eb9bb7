// The Markdown that chat models write, as DOM nodes. Text only ever becomes text nodes, so it cannot become markup.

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

const INLINE = new RegExp([
  /\\(?<escaped>[\\`*_~|#[\]()<>-])/,
  /(?<ticks>`+)(?<code>[^`].*?)\k<ticks>/,
  /!?\[(?<label>[^[\]\n]+)\]\((?<url>https?:\/\/[^\s)]+)\)/,
  /\*\*(?<strong>\S(?:.*?\S)??)\*\*(?!\*)/,
  /~~(?<del>\S(?:.*?\S)??)~~/,
  /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:.*?\S)??)\k<mark>(?![\w*])/,
].map(pattern => pattern.source).join("|"), "g");

function inline(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    const { escaped, code, label, url } = match.groups;
    const emphasis = ["strong", "del", "em"].find(tag => match.groups[tag]);
    nodes.push(text.slice(end, match.index));
    if (code) nodes.push(element("code", {}, code));
    else if (url) nodes.push(element("a", { href: url, target: "_blank", rel: "noreferrer" }, ...inline(label)));
    else nodes.push(emphasis ? element(emphasis, {}, ...inline(match.groups[emphasis])) : escaped);
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function takeWhile(lines, accepts) {
  const end = lines.findIndex(line => !accepts(line));
  return lines.splice(0, end < 0 ? lines.length : end);
}

const indentOf = line => line.search(/\S|$/);
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const LIST_ITEM = /^\s*(?:[-*+]|(\d{1,9})[.)])\s+/;

function codeBlock(lines, [, indent, fence, language]) {
  lines.shift();
  const isEnd = line => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const code = takeWhile(lines, line => !isEnd(line)).map(line => dedent(line, indent.length)).join("\n");
  lines.shift();
  const title = element("header", {}, element("small", {}, language.trim()), copyButton(() => code));
  return element("div", { className: "code" }, title, element("pre", {}, element("code", {}, code)));
}

function list(lines, [, number]) {
  const node = number ? element("ol", { start: number }) : element("ul"), indent = indentOf(lines[0]);
  for (let item; (item = lines[0]?.match(LIST_ITEM)) && !item[1] === !number;) {
    const first = lines.shift().slice(item[0].length);
    const rest = takeWhile(lines, line => !line.trim() || indentOf(line) > indent);
    node.append(element("li", {}, ...blocks([first, ...rest.map(line => dedent(line, item[0].length))])));
  }
  return node;
}

function table(lines) {
  if (!/^[\s|:]*-[\s|:-]*$/.test(lines[1] ?? "") || !lines[1].includes("|")) return null;
  const [head, , ...body] = takeWhile(lines, line => line.includes("|"));
  const cells = line => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  const row = (line, tag) => element("tr", {}, ...cells(line).map(cell => element(tag, {}, ...inline(cell.trim()))));
  return element("table", {}, row(head, "th"), ...body.map(line => row(line, "td")));
}

// Each kind of block: how its first line starts, and a reader that takes its lines off the list.
const BLOCKS = [
  [/^(\s*)(`{3,}|~{3,})([^`]*)$/, codeBlock],
  [/^(#{1,6})\s+/, (lines, [start, level]) => element(`h${level.length}`, {}, ...inline(lines.shift().slice(start.length)))],
  [/^\s*([-*_])(\s*\1){2,}\s*$/, lines => lines.shift() && element("hr")],
  [/^\s*>/, lines => element("blockquote", {}, ...blocks(takeWhile(lines, line => /^\s*>/.test(line)).map(unquote)))],
  [LIST_ITEM, list],
  [/^\s*\|/, table],
];
const unquote = line => line.replace(/^\s*> ?/, "");

function paragraph(lines) {
  const isProse = line => line.trim() && !BLOCKS.some(([start]) => start.test(line));
  return element("p", {}, ...inline([lines.shift(), ...takeWhile(lines, isProse)].join("\n")));
}

function blocks(lines) {
  const nodes = [];
  while (takeWhile(lines, line => !line.trim()), lines.length) {
    const [start, read] = BLOCKS.find(([start]) => start.test(lines[0])) ?? [];
    nodes.push(read?.(lines, lines[0].match(start)) ?? paragraph(lines));
  }
  return nodes;
}

const markdown = text => blocks(text.split(/\r?\n/));
