// Keeps a server's reports of the last minute, and works out rates from the differences between their counters.

const KEPT_S = 60;
const RATE_REPORTS = 3; // A current rate spans this many reports, which smooths it a little.

/** @typedef {(report: ServerReport) => number} Counter */

export class ReportHistory {
  /** @type {ServerReport[]} */
  #reports;

  /** @param {ServerReport} first */
  constructor(first) {
    this.#reports = [first];
  }

  get latest() {
    return this.#reports[this.#reports.length - 1];
  }

  /** @param {ServerReport} report */
  add(report) {
    const hasRestarted = report.status.pid !== this.latest.status.pid || report.clock_s <= this.latest.clock_s;
    const kept = hasRestarted ? [] : this.#reports.filter((earlier) => report.clock_s - earlier.clock_s <= KEPT_S);
    this.#reports = [...kept, report];
  }

  /**
   * Returns how fast a counter has grown in the last few seconds.
   * @param {Counter} counter
   */
  rate(counter) {
    return rateBetween(this.#reports.at(-RATE_REPORTS) ?? this.#reports[0], this.latest, counter);
  }

  /**
   * Returns how fast a counter grew from each report to the next.
   * @param {Counter} counter
   */
  rates(counter) {
    return this.#reports.slice(1).map((report, index) => rateBetween(this.#reports[index], report, counter));
  }

  /**
   * Returns a period in which the counter `work` has grown, with a function that gives any counter's growth in it.
   *
   * That is the span of the kept reports if the server has worked in it, and otherwise all the time since its start.
   * @param {Counter} work
   */
  busyPeriod(work) {
    const [oldest] = this.#reports;
    const latest = this.latest;
    const isRecent = work(latest) > work(oldest);
    return {
      name: isRecent ? `in the last ${Math.round(latest.clock_s - oldest.clock_s)}\u00a0s` : "since the start",
      /** @param {Counter} counter */
      growth: (counter) => Math.max(counter(latest) - (isRecent ? counter(oldest) : 0), 0),
    };
  }
}

/**
 * @param {ServerReport} earlier
 * @param {ServerReport} later
 * @param {Counter} counter
 */
function rateBetween(earlier, later, counter) {
  return earlier === later ? 0 : (counter(later) - counter(earlier)) / (later.clock_s - earlier.clock_s);
}
