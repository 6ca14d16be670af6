// Builds and updates elements. Every string becomes a text node, so nothing here can turn text into markup.

/** @typedef {Node | string | null} Child */

/**
 * Returns a new element. A child that is null is left out.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string>} attributes
 * @param {Child[]} children
 */
export function element(tag, attributes = {}, children = []) {
  const created = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    created.setAttribute(name, value);
  }
  for (const child of children) {
    if (child !== null) {
      created.append(child);
    }
  }
  return created;
}

/**
 * Returns the element of index.html that has this id.
 * @template {HTMLElement} Kind
 * @param {string} id
 * @param {new () => Kind} kind
 */
export function byId(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) {
    throw new Error(`The page has no ${kind.name} with the id ${id}.`);
  }
  return found;
}

/**
 * Returns a button that looks like plain text.
 * @param {string} label
 * @param {() => void} onClick
 */
export function quietButton(label, onClick) {
  const button = element("button", { type: "button", class: "quiet" }, [label]);
  button.addEventListener("click", onClick);
  return button;
}

/**
 * Returns a button that copies a text to the clipboard.
 * @param {() => string} readText
 */
export function copyButton(readText) {
  /** @param {ClipboardEvent} event */
  const supplyText = (event) => {
    event.clipboardData?.setData("text/plain", readText());
    event.preventDefault();
  };
  const button = quietButton("Copy", () => {
    // navigator.clipboard is missing on a page that another machine serves without TLS.
    document.addEventListener("copy", supplyText);
    button.textContent = document.execCommand("copy") ? "Copied" : "Cannot copy";
    document.removeEventListener("copy", supplyText);
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}

/**
 * Gives an element these children. Those that it has already are not moved, so they keep the focus and the selection.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function setChildren(parent, children) {
  const kept = new Set(children);
  for (const child of [...parent.children]) {
    if (!kept.has(child)) {
      child.remove();
    }
  }
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) {
      next = child.nextElementSibling;
    } else {
      parent.insertBefore(child, next);
    }
  }
}

/**
 * Sets an element's text only if that changes it, so that a selection lasts and a screen reader says it once.
 * @param {Element} target
 * @param {string} text
 */
export function setText(target, text) {
  if (target.textContent !== text) {
    target.textContent = text;
  }
}

/**
 * Returns a part of a chart, whose size the style sheet takes from `--share`.
 * @param {string} className
 * @param {number} share From 0 to 1.
 */
export function shareOf(className, share) {
  const part = element("span", { class: className });
  part.style.setProperty("--share", String(share));
  return part;
}
