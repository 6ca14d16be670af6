// Formats numbers and messages for people to read.

/**
 * Returns a number with separators between its thousands, and with at most so many decimals.
 * @param {number} value
 */
export function number(value, decimals = 0) {
  return value.toLocaleString("en-US", { maximumFractionDigits: decimals });
}

/**
 * Returns a measurement with three significant digits, or with more if it is above a thousand.
 * @param {number} value
 */
export function measured(value) {
  return value >= 100 ? number(value) : number(value, value >= 10 ? 1 : 2);
}

/**
 * Returns a share as a percentage. Only nothing is 0%, and only the whole is 100%.
 * @param {number} share
 */
export function percent(share) {
  return share > 0 && share < 0.01 ? "<1%" : `${Math.floor(100 * share + 1e-9)}%`;
}

/** @param {number} sizeBytes */
export function size(sizeBytes) {
  return sizeBytes >= 2 ** 30 ? `${measured(sizeBytes / 2 ** 30)} GiB` : `${measured(sizeBytes / 2 ** 20)} MiB`;
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/**
 * Returns one of the server's messages with a capital letter and a full stop.
 * @param {string} message
 */
export function sentence(message) {
  const stop = /[.!?]$/.test(message) ? "" : ".";
  return message.charAt(0).toUpperCase() + message.slice(1) + stop;
}

/** @param {number[]} values */
export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}
