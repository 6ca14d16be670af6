// Draws the plan. Each worker has a row and each layer a column, and a cell is filled as far as that worker holds it.

import { element, shareOf } from "./dom.js";
import { counted, percent, size } from "./format.js";

/** @param {ServerReport} report */
export function drawPlan(report) {
  const rows = report.placements.map((placement, index) => drawWorker(placement, report.status.workers[index], report));
  const axis = element("div", { class: "axis", "aria-hidden": "true" }, [
    element("span", {}, ["layer 0"]),
    element("span", {}, [`layer ${report.layers - 1}`]),
  ]);
  return [...rows, axis];
}

/**
 * @param {Placement} placement
 * @param {WorkerStatus} worker
 * @param {ServerReport} report
 */
function drawWorker(placement, worker, report) {
  const title = element("div", { class: "worker-title" }, [
    element("h3", {}, [hardwareOf(worker)]),
    element("span", { class: "muted" }, [`${placement.name}, ${counted(worker.threads, "thread")}`]),
  ]);
  const loading = element("progress", { value: String(worker.loaded), "aria-label": `${placement.name} loading` });
  const holdings = element("div", { class: "holdings" }, [
    drawLane("bases", placement.bases, report.layers),
    drawLane("residuals", placement.residuals, report.layers),
    element("p", { class: "muted" }, [describeHoldings(placement, report.has_residuals ? "bases" : "experts")]),
    worker.loaded < 1 ? loading : null,
  ]);
  return element("div", { class: "worker" }, [title, holdings]);
}

/** @param {WorkerStatus} worker */
function hardwareOf({ device, node }) {
  if (device === null) {
    return node === null ? "Host memory" : `NUMA node ${node}`;
  }
  return device === "cpu" ? "CPU device" : device.replace("cuda:", "GPU ");
}

/**
 * Returns a cell for each layer of the model, or null if the worker holds nothing of this kind.
 * @param {"bases" | "residuals"} kind
 * @param {Record<number, number | null>} shareByLayer
 * @param {number} layers
 */
function drawLane(kind, shareByLayer, layers) {
  if (Object.keys(shareByLayer).length === 0) {
    return null;
  }
  const cells = Array.from({ length: layers }, (_, layer) => {
    const share = shareByLayer[layer];
    if (share === undefined) {
      return shareOf("cell", 0);
    }
    const cell = share === null ? shareOf("cell held dense", 1) : shareOf(`cell held ${kind}`, share);
    cell.title = share === null ? `Layer ${layer}: dense` : `Layer ${layer}: ${percent(share)} of its ${kind}`;
    return cell;
  });
  return element("div", { class: "lane", "aria-hidden": "true" }, cells);
}

/**
 * Says in words what a worker's lanes show.
 * @param {Placement} placement
 * @param {string} basesName A GGUF that is served as it is has whole experts instead of bases.
 */
function describeHoldings({ bases, residuals, base_bytes, residual_bytes, memory }, basesName) {
  const parts = [];
  if (memory) {
    parts.push(`runs ${describeLayers(bases)}`);
    if (memory.base_bytes > 0) {
      parts.push(
        `${percent(memory.cached_bytes / memory.base_bytes)} of their ${basesName} cached, ${size(base_bytes)}`,
      );
    }
    parts.push(`other weights ${size(memory.other_bytes)}`, `KV ${size(memory.kv_bytes)}`);
    if (memory.state_bytes > 0) {
      parts.push(`recurrent state ${size(memory.state_bytes)}`);
    }
  } else if (base_bytes > 0) {
    parts.push(`${describeSlice(bases, basesName)}, ${size(base_bytes)}`);
  }
  if (residual_bytes > 0) {
    parts.push(`${describeSlice(residuals, "residuals")}, ${size(residual_bytes)}`);
  }
  return parts.join(" · ") || "holds nothing";
}

/**
 * @param {Record<number, number | null>} shareByLayer A CPU worker has the same share of each.
 * @param {string} name
 */
function describeSlice(shareByLayer, name) {
  const share = Object.values(shareByLayer)[0] ?? 1;
  return `${share < 1 ? `${percent(share)} of the ` : ""}${name} of ${describeLayers(shareByLayer)}`;
}

/** @param {Record<number, unknown>} byLayer */
function describeLayers(byLayer) {
  const layers = Object.keys(byLayer).map(Number);
  const first = layers[0];
  const last = layers[layers.length - 1];
  if (first === last) {
    return `layer ${first}`;
  }
  return last - first + 1 === layers.length ? `layers ${first}–${last}` : counted(layers.length, "layer");
}
