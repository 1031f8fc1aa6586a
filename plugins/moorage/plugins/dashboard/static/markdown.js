// Markdown as models write it, made into elements. HTML in it stays text, and nothing in it is fetched.

import { button, element } from "./dom.js";

const DEEPEST = 12;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[*_`~[\]|#<>\\])/,
    /(?<!`)(?<ticks>`+)(?!`)(?<code>.+?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]*)\]\((?<target>https?:\/\/(?:[^\s()]|\([^\s()]*\))+)\)/,
    /(?<url>https?:\/\/[^\s<>"]*[^\s<>".,;:!?)*])/,
    /\*\*(?<strong>\S.{0,999}?)(?<=\S)\*\*(?!\*)/,
    /~~(?<del>\S.{0,999}?)(?<=\S)~~/,
    /(?<![\p{L}\p{N}_*])(?<mark>[*_])(?<em>[^\s*_].{0,999}?)(?<=[^\s*_])\k<mark>(?![\p{L}\p{N}_*])/u,
  ].map(({ source }) => source).join("|"),
  "gu",
);

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

function blocks(lines, depth) {
  if (depth > DEEPEST) return [element("p", lines.join("\n"))];
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    const [node, end] = lines[at].trim() ? (readerAt(lines, at) ?? paragraph)(lines, at, depth) : [null, at + 1];
    if (node) nodes.push(node);
    at = end;
  }
  return nodes;
}

/** What reads the block that begins at this line, unless it is a paragraph. A reader gives its element and its end. */
function readerAt(lines, at) {
  const readers = [[FENCE, code], [HEADING, heading], [RULE, rule], [QUOTE, quote], [ITEM, list]];
  const found = readers.find(([start]) => start.test(lines[at]))?.[1];
  return found ?? (lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "") ? table : null);
}

function endOf(lines, at, belongs) {
  let end = at + 1;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

function paragraph(lines, at) {
  const end = endOf(lines, at, (line, index) => line.trim() && !readerAt(lines, index));
  return [element("p", inline(lines.slice(at, end).join("\n"))), end];
}

function heading(lines, at) {
  const [, marks, title] = HEADING.exec(lines[at]);
  return [element(`h${Math.min(marks.length + 2, 6)}`, inline(title)), at + 1];
}

const rule = (_, at) => [element("hr"), at + 1];
const indentOf = (line) => line.search(/[^ ]|$/);
const outdent = (line, width) => line.slice(Math.min(indentOf(line), width));

function code(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]);
  const end = endOf(lines, at, (line) => !(line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim())));
  const text = lines.slice(at + 1, end).map((line) => outdent(line, indent.length)).join("\n");
  const copy = navigator.clipboard ? button("button.minor", "Copy", () => navigator.clipboard.writeText(text)) : null;
  return [element("figure", element("figcaption", element("span.quiet", language), copy), element("pre", element("code", text))), end + 1];
}

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  return [element("blockquote", blocks(lines.slice(at, end).map((line) => line.replace(QUOTE, "")), depth + 1)), end];
}

function list(lines, at, depth) {
  const [, indent, start] = ITEM.exec(lines[at]);
  const node = start ? Object.assign(element("ol"), { start }) : element("ul");
  for (let item; (item = ITEM.exec(lines[at] ?? "")) && !item[2] === !start && !RULE.test(lines[at]); ) {
    const end = endOf(lines, at, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const rest = lines.slice(at + 1, end).map((line) => outdent(line, item[0].length));
    node.append(element("li", blocks([lines[at].slice(item[0].length), ...rest], depth + 1)));
    at = end;
  }
  return [node, at];
}

function table(lines, at) {
  const end = endOf(lines, at, (line) => line.includes("|"));
  const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  const row = (tag, line) => element("tr", cells(line).map((cell) => element(tag, inline(cell.trim()))));
  const body = lines.slice(at + 2, end).map((line) => row("td", line));
  return [element("div.scrolls", element("table", element("thead", row("th", lines[at])), element("tbody", body))), end];
}

function inline(text, depth = 0) {
  if (depth > DEEPEST) return [text];
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(done, match.index), span(match.groups, depth + 1));
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)];
}

function span(groups, depth) {
  const { escaped, code, label, target, url } = groups;
  if (escaped) return escaped;
  if (code) return element("code", code);
  const href = target ?? url;
  if (href) return Object.assign(element("a", label || href), { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  const tag = ["strong", "del", "em"].find((name) => groups[name]);
  return element(tag, inline(groups[tag], depth));
}
