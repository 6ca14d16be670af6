// Draws the live figures: the rates, the queue, the KV pool, the expert cache, and where a token's time goes.

import { element, shareOf } from "./dom.js";
import { counted, measured, number, percent, sum } from "./format.js";

/** @import { Counter, ReportHistory } from "./history.js" */

const CHART_BARS = 60;
const MIN_SHOWN_MS = 0.005;
/** @type {Record<string, string>} These are the parts of `StepTimes.parts_s`. */
const PART_NAMES = {
  layers: "Layers, on the device",
  refining: "Experts, on the CPU",
  head: "Head",
  sampling: "Sampling",
  coordination: "Coordination",
};

/** @type {Counter} */
const generatedTokens = ({ status }) => status.times.decode.sampled_tokens + status.times.prefill.sampled_tokens;
/** @type {Counter} It leaves out the tokens of steps that also held a prompt, as those count as prefill. */
const decodedTokens = ({ status }) => status.times.decode.sampled_tokens;
/** @type {Counter} */
const prefilledTokens = ({ status }) => status.prefilled_tokens;
/** @type {Counter} */
const routedExperts = ({ status }) => status.experts.routed;

/** @param {ReportHistory} history */
export function drawGauges(history) {
  const { status, page_tokens: pageTokens } = history.latest;
  const usedShare = 1 - status.free_kv_pages / status.kv_pages;
  const poolTokens = number(status.kv_pages * pageTokens);
  const prefixTokens = number(status.reusable_kv_pages * pageTokens);
  return [
    rateGauge("Decode", history, generatedTokens, busyRate(history, decodedTokens, "decode")),
    rateGauge("Prefill", history, prefilledTokens, busyRate(history, prefilledTokens, "prefill")),
    gauge("Requests", `${status.running} running`, `${status.waiting} in the queue`, null),
    gauge(
      "KV pool",
      `${percent(usedShare)} in use`,
      `of ${poolTokens} tokens; ${prefixTokens} hold prefixes`,
      meter(usedShare),
    ),
    hitRateGauge(history),
  ];
}

/**
 * Returns the time of the decode steps, divided by the tokens that they gave and split into its parts.
 * @param {ReportHistory} history
 */
export function drawTimePerToken(history) {
  const period = history.busyPeriod(decodedTokens);
  const tokens = period.growth(decodedTokens);
  if (tokens === 0) {
    return [element("p", { class: "muted" }, ["No token has been decoded yet."])];
  }
  const allParts = Object.keys(PART_NAMES).map((part) => {
    const timeS = period.growth((report) => report.decode_parts_s[part]);
    return { part, timeMs: (1000 * timeS) / tokens };
  });
  const parts = allParts.filter(({ timeMs }) => timeMs >= MIN_SHOWN_MS);
  const totalMs = sum(allParts.map(({ timeMs }) => timeMs));
  const segments = parts.map(({ part, timeMs }) => shareOf(`part ${part}`, timeMs / totalMs));
  const legend = parts.map(({ part, timeMs }) => {
    return element("li", {}, [
      element("span", { class: `swatch ${part}` }),
      PART_NAMES[part],
      element("b", {}, [`${measured(timeMs)} ms`]),
    ]);
  });
  return [
    element("p", {}, [
      element("span", { class: "reading" }, [`${measured(totalMs)} ms`]),
      element("span", { class: "muted" }, [` on average, over ${counted(tokens, "token")} ${period.name}`]),
    ]),
    element("div", { class: "parts", "aria-hidden": "true" }, segments),
    element("ul", { class: "legend" }, legend),
  ];
}

/**
 * @param {string} name
 * @param {ReportHistory} history
 * @param {Counter} tokens
 * @param {string} detail
 */
function rateGauge(name, history, tokens, detail) {
  const rates = history.rates(tokens).slice(-CHART_BARS);
  const peak = Math.max(...rates, 0);
  const bars = rates.map((rate) => shareOf("bar", peak > 0 ? rate / peak : 0));
  const chart = element("div", { class: "chart", "aria-hidden": "true" }, bars);
  return gauge(name, `${number(history.rate(tokens), 1)} tokens/s`, detail, chart);
}

/**
 * Says how fast a phase's steps were, without the idle time between them.
 * @param {ReportHistory} history
 * @param {Counter} tokens
 * @param {"prefill" | "decode"} phase
 */
function busyRate(history, tokens, phase) {
  const period = history.busyPeriod(tokens);
  const timeS = period.growth(({ status }) => status.times[phase].total_s);
  return timeS > 0 ? `${measured(period.growth(tokens) / timeS)} while busy, ${period.name}` : "none yet";
}

/** @param {ReportHistory} history */
function hitRateGauge(history) {
  const period = history.busyPeriod(routedExperts);
  const routed = period.growth(routedExperts);
  if (routed === 0) {
    return gauge("Expert cache", "–", "no token has been routed yet", meter(0));
  }
  const hitRate = 1 - period.growth(({ status }) => status.experts.missed) / routed;
  return gauge("Expert cache", `${percent(hitRate)} hits`, period.name, meter(hitRate));
}

/**
 * @param {string} name
 * @param {string} reading
 * @param {string} detail
 * @param {HTMLElement | null} picture
 */
function gauge(name, reading, detail, picture) {
  return element("section", { class: "card gauge", "aria-label": name }, [
    element("h2", {}, [name]),
    element("p", { class: "reading" }, [reading]),
    element("p", { class: "muted" }, [detail]),
    picture,
  ]);
}

/** @param {number} share */
function meter(share) {
  return element("div", { class: "meter", "aria-hidden": "true" }, [shareOf("part", share)]);
}
