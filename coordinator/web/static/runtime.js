// Runs the Runtime view. In a cluster, it shows one replica at a time.

import { byId, element, setText } from "./dom.js";
import { counted } from "./format.js";
import { drawGauges, drawTimePerToken } from "./gauges.js";
import { ReportHistory } from "./history.js";
import { drawPlan } from "./plan_picture.js";

export class Runtime {
  #replicas = byId("replica", HTMLSelectElement);
  /** @type {Map<string, ReportHistory>} */
  #historyByReplica = new Map();
  #drawnPlan = "";

  constructor() {
    this.#replicas.addEventListener("change", () => this.#draw());
  }

  /** @param {ServerReport[]} reports */
  take(reports) {
    const earlier = this.#historyByReplica;
    this.#historyByReplica = new Map();
    for (const report of reports) {
      const history = earlier.get(report.replica) ?? new ReportHistory(report);
      history.add(report);
      this.#historyByReplica.set(report.replica, history);
    }
    this.#listReplicas();
    this.#draw();
  }

  #listReplicas() {
    const ids = [...this.#historyByReplica.keys()].sort();
    const listed = [...this.#replicas.options].map((option) => option.value);
    if (ids.length !== listed.length || ids.some((id, index) => id !== listed[index])) {
      const selected = this.#replicas.value;
      this.#replicas.replaceChildren(...ids.map((id) => element("option", { value: id }, [id])));
      this.#replicas.value = ids.includes(selected) ? selected : ids[0];
    }
    byId("replicas", HTMLElement).hidden = ids[0] === "";
    setText(byId("replica-count", HTMLElement), `of ${counted(ids.length, "running replica")}`);
  }

  #draw() {
    const history = this.#historyByReplica.get(this.#replicas.value);
    if (!history) {
      return;
    }
    byId("readings", HTMLElement).hidden = false;
    byId("gauges", HTMLElement).replaceChildren(...drawGauges(history));
    byId("time-per-token", HTMLElement).replaceChildren(...drawTimePerToken(history));
    // The plan changes only while it loads, and drawing it again would close a cell's tooltip.
    const report = history.latest;
    const plan = JSON.stringify(report.status.workers);
    if (plan !== this.#drawnPlan) {
      this.#drawnPlan = plan;
      byId("plan", HTMLElement).replaceChildren(...drawPlan(report));
      setText(byId("bases-name", HTMLElement), report.has_residuals ? "Bases" : "Whole experts");
      byId("residuals-key", HTMLElement).hidden = !report.has_residuals;
    }
  }
}
