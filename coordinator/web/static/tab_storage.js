// Keeps small values across a reload, for as long as the tab is open. If the browser blocks that, they are forgotten.

/** @param {string} name */
export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(`rapidmoe.${name}`) ?? "null");
  } catch {
    return null;
  }
}

/**
 * @param {string} name
 * @param {unknown} value
 */
export function remember(name, value) {
  try {
    sessionStorage.setItem(`rapidmoe.${name}`, JSON.stringify(value));
  } catch {
    // The value is still in the page, and lasts until a reload.
  }
}
