// Splits the lines of Markdown into blocks, and the blocks into their items or cells. It builds no elements.
//
// It follows CommonMark and GitHub's tables, but is laxer about indentation, as models are.

/**
 * @typedef {"fence" | "indented" | "math" | "heading" | "underlined" | "rule" | "quote" | "list" | "table"
 *   | "paragraph"} Kind
 * @typedef {{ kind: Kind, lines: string[] }} Block
 */

const OPENING_FENCE = /^([ \t]*)(`{3,}(?=[^`]*$)|~{3,})(.*)$/s;
const OPENING_MATH = /^\s*(?:\$\$|\\\[)/;
const CLOSING_MATH = /\$\$|\\\]/;
const HEADING = /^ {0,3}(#{1,6}) +(?=\S)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,80} *$/;
const QUOTE = /^ {0,3}> ?/;
const LIST_MARKER = /^([ \t]*)([-*+]|\d{1,9}[.)])(?: +|$)/;
const UNDERLINE = /^(?:={3,}|-{3,}) *$/;
const CELL_BORDER = /`[^`]*`|\\\||(\|)/g;
const DELIMITER_CELL = /^:?-+:?$/;
const CODE_INDENT = 4;

/**
 * @param {string[]} lines
 * @returns {Block[]}
 */
export function splitBlocks(lines) {
  const blocks = [];
  let start = 0;
  while (start < lines.length) {
    if (isBlank(lines[start])) {
      start += 1;
      continue;
    }
    const kind = kindAt(lines, start);
    const end = endOf(kind, lines, start);
    blocks.push({ kind, lines: lines.slice(start, end) });
    start = end;
  }
  return blocks;
}

/**
 * Returns a fenced block's language and code. While an answer streams, its closing fence may be yet to come.
 * @param {string[]} lines
 */
export function readFence([opening, ...rest]) {
  const [, indent, , info] = OPENING_FENCE.exec(opening) ?? [];
  const isClosed = rest.length > 0 && closesFence(rest[rest.length - 1], opening);
  const code = (isClosed ? rest.slice(0, -1) : rest).map((line) => dedent(line, indentOf(indent)));
  return { language: info.trim(), code: code.join("\n") };
}

/** @param {string[]} lines */
export function readIndented(lines) {
  return { language: "", code: lines.map((line) => dedent(line, CODE_INDENT)).join("\n") };
}

/** @param {string[]} lines */
export function readHeading([line, underline]) {
  if (underline) {
    return { level: underline.startsWith("=") ? 1 : 2, text: line.trim() };
  }
  const [marker = "", hashes] = HEADING.exec(line) ?? [];
  return { level: hashes.length, text: line.slice(marker.length).trim() };
}

/** @param {string[]} lines */
export function readQuote(lines) {
  return lines.map((line) => line.replace(QUOTE, ""));
}

/**
 * Returns a list's items, each with its lines and, unless it has a bullet, its number.
 * @param {string[]} lines
 */
export function readList(lines) {
  /** @type {{ number: number | null, lines: string[] }[]} */
  const items = [];
  let contentIndent = 0;
  for (const line of lines) {
    if (isNextItem(line, lines[0])) {
      const [marker = "", , symbol] = LIST_MARKER.exec(line) ?? [];
      contentIndent = marker.length;
      items.push({ number: isNumbered(line) ? parseInt(symbol) : null, lines: [line.slice(marker.length)] });
    } else {
      items[items.length - 1].lines.push(dedent(line, contentIndent));
    }
  }
  return items;
}

/**
 * Returns a table's cells. A row keeps any cells that it has too many.
 * @param {string[]} lines
 */
export function readTable(lines) {
  const [headings, delimiters, ...rows] = lines.map(splitCells);
  const alignments = delimiters.map((delimiter) => {
    if (!delimiter.endsWith(":")) {
      return "left";
    }
    return delimiter.startsWith(":") ? "center" : "right";
  });
  return { headings, alignments, rows };
}

/**
 * Returns the kind of block that would begin at a line.
 * @param {string[]} lines
 * @param {number} index
 * @returns {Kind}
 */
function kindAt(lines, index) {
  const line = lines[index];
  if (OPENING_FENCE.test(line)) return "fence";
  if (OPENING_MATH.test(line) && !CLOSING_MATH.test(line.replace(OPENING_MATH, ""))) return "math";
  if (HEADING.test(line)) return "heading";
  if (RULE.test(line)) return "rule";
  if (QUOTE.test(line)) return "quote";
  if (LIST_MARKER.test(line)) return "list";
  if (indentOf(line) >= CODE_INDENT) return "indented";
  if (beginsTable(line, lines[index + 1] ?? "")) return "table";
  return UNDERLINE.test(lines[index + 1] ?? "") ? "underlined" : "paragraph";
}

/**
 * Returns the index of the first line after a block.
 * @param {Kind} kind
 * @param {string[]} lines
 * @param {number} start
 */
function endOf(kind, lines, start) {
  /** @param {(index: number) => boolean} belongs */
  const takeWhile = (belongs) => {
    let end = start + 1;
    while (end < lines.length && belongs(end)) {
      end += 1;
    }
    while (isBlank(lines[end - 1]) && kind !== "fence") {
      end -= 1;
    }
    return end;
  };
  const first = lines[start];
  switch (kind) {
    case "heading":
    case "rule":
      return start + 1;
    case "underlined":
      return start + 2;
    case "fence":
      return takeWhile((index) => !closesFence(lines[index], first)) + 1;
    case "math": // Its lines may look like a list or a quotation. TeX allows no blank one.
      return takeWhile(
        (index) => !isBlank(lines[index]) && (index === start + 1 || !CLOSING_MATH.test(lines[index - 1])),
      );
    case "indented":
      return takeWhile((index) => isBlank(lines[index]) || indentOf(lines[index]) >= CODE_INDENT);
    case "quote":
      return takeWhile((index) => QUOTE.test(lines[index]) || continuesText(lines, index));
    case "table":
      return takeWhile((index) => lines[index].includes("|"));
    case "list":
      return takeWhile((index) => {
        const line = lines[index];
        return isBlank(line) || isNested(line, first) || isNextItem(line, first) || continuesText(lines, index);
      });
    case "paragraph":
      return takeWhile((index) => continuesText(lines, index));
  }
}

/**
 * Tells whether a line goes on with the text of the line before it.
 * @param {string[]} lines
 * @param {number} index
 */
function continuesText(lines, index) {
  if (isBlank(lines[index]) || isBlank(lines[index - 1]) || OPENING_FENCE.test(lines[index - 1])) {
    return false;
  }
  return ["paragraph", "indented", "underlined"].includes(kindAt(lines, index));
}

/**
 * @param {string} line
 * @param {string} opening
 */
function closesFence(line, opening) {
  const fence = line.trim();
  if (!/^(?:`{3,}|~{3,})$/.test(fence) || indentOf(line) >= indentOf(opening) + CODE_INDENT) {
    return false;
  }
  const [, , openingFence] = OPENING_FENCE.exec(opening) ?? [];
  return fence.startsWith(openingFence);
}

/**
 * Tells whether a line is indented enough to lie within an item of the list that `firstItem` begins.
 * @param {string} line
 * @param {string} firstItem
 */
function isNested(line, firstItem) {
  return indentOf(line) >= indentOf(firstItem) + 2;
}

/**
 * @param {string} line
 * @param {string} firstItem
 */
function isNextItem(line, firstItem) {
  const isItem = LIST_MARKER.test(line) && !RULE.test(line);
  return isItem && !isNested(line, firstItem) && isNumbered(line) === isNumbered(firstItem);
}

/** @param {string} item */
function isNumbered(item) {
  return /^\s*\d/.test(item);
}

/**
 * @param {string} line
 * @param {string} nextLine
 */
function beginsTable(line, nextLine) {
  if (!line.includes("|") || !nextLine.includes("|")) {
    return false;
  }
  const delimiters = splitCells(nextLine);
  return delimiters.length === splitCells(line).length && delimiters.every((cell) => DELIMITER_CELL.test(cell));
}

/** @param {string} row */
function splitCells(row) {
  const inside = row.trim().replace(/^\||(?<!\\)\|$/g, "");
  const cells = [];
  let start = 0;
  for (const border of inside.matchAll(CELL_BORDER)) {
    if (border[1]) {
      cells.push(inside.slice(start, border.index));
      start = border.index + 1;
    }
  }
  cells.push(inside.slice(start));
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** @param {string} line */
function isBlank(line) {
  return line.trim() === "";
}

/** @param {string} line */
function indentOf(line) {
  return line.slice(0, line.search(/[^ \t]|$/)).replaceAll("\t", " ".repeat(CODE_INDENT)).length;
}

/**
 * @param {string} line
 * @param {number} maxSpaces
 */
function dedent(line, maxSpaces) {
  let spaces = 0;
  let start = 0;
  while (spaces < maxSpaces && (line[start] === " " || line[start] === "\t")) {
    spaces += indentOf(line[start]);
    start += 1;
  }
  return line.slice(start);
}
