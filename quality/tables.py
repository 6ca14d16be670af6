"""Formats the tables that `rapidmoe eval` and `rapidmoe calibrate` print."""

from collections.abc import Sequence

from msgspec.structs import replace

from rapidmoe.protocols.printing import table
from rapidmoe.quality.calibrate import Candidate
from rapidmoe.quality.evaluate import SERVER_POLICY, Evaluation, Result

_FIGURE_HEADINGS = ["KL", "Same top token", "Perplexity", "Mean refined", "CPU MB a token"]


def server_results(evaluation: Evaluation) -> list[Result]:
    """Returns the results of the server's policy. Where both phases give the same figures, one stands for both."""
    results = [result for result in evaluation.results if result.policy == SERVER_POLICY]
    prefills = [result for result in results if result.phase == "prefill"]
    decodes = [result for result in results if result.phase == "decode"]
    merged = []
    for prefill, decode in zip(prefills, decodes, strict=True):
        if replace(decode, phase="prefill") == prefill:
            merged.append(replace(prefill, phase="both"))
        else:
            merged += [prefill, decode]
    return merged


def partly_refined(evaluation: Evaluation) -> list[Result]:
    """Returns those results of the server's policy in which the layers refine different amounts."""
    return [result for result in server_results(evaluation) if len(set(result.refined_by_layer)) > 1]


def evaluation_tables(evaluation: Evaluation) -> str:
    """Returns the report on one text."""
    sections = [_introduction(evaluation), _server_table(server_results(evaluation))]
    compared = [result for result in evaluation.results if result.policy != SERVER_POLICY]
    if compared:
        sections.append(_comparison_section(compared))
    uneven = partly_refined(evaluation)
    if uneven:
        sections.append(_layer_section(uneven))
    return "\n\n".join(sections)


def candidate_table(candidates: Sequence[Candidate]) -> str:
    """Returns a table with a row for each candidate of a calibration."""
    headings = ["KL exponent", "R", "Decode factor", "Prefill refined", "Decode refined", "Prefill KL", "Decode KL"]
    if candidates[0].times is not None:
        headings += ["Estimated TTFT, s", "Estimated TPOT, s"]
    return table(headings, [_candidate_row(candidate) for candidate in candidates])


def _introduction(evaluation: Evaluation) -> str:
    text = (
        f"{evaluation.text}: {evaluation.windows} windows of {evaluation.window_tokens} tokens. "
        f"The source's perplexity is {evaluation.source_perplexity:.2f}."
    )
    if evaluation.source_kl is not None:
        text += f" KL is from the reference; the source's is {evaluation.source_kl:.4f}."
    return text


def _server_table(results: Sequence[Result]) -> str:
    rows = [[result.bundle, f"{result.refine:g}", result.phase, *_figures(result)] for result in results]
    return table(["Bundle", "R", "Phase", *_FIGURE_HEADINGS], rows)


def _comparison_section(results: Sequence[Result]) -> str:
    caption = f"Policies at R = {results[0].refine:g}. Each window's first half is prefill, and its second half decode."
    rows = [[result.bundle, result.policy, *_figures(result), f"{result.second_half_kl:.4f}"] for result in results]
    return caption + "\n\n" + table(["Bundle", "Policy", *_FIGURE_HEADINGS, "KL of decode"], rows)


def _layer_section(results: Sequence[Result]) -> str:
    caption = "Mean refined in each MoE layer, by bundle, R and phase."
    headings = ["MoE layer"] + [f"{result.bundle} {result.refine:g} {result.phase}" for result in results]
    rows = []
    for layer in range(len(results[0].refined_by_layer)):
        rows.append([str(layer)] + [f"{result.refined_by_layer[layer]:.2f}" for result in results])
    return caption + "\n\n" + table(headings, rows)


def _figures(result: Result) -> list[str]:
    """Returns the cells that go under `_FIGURE_HEADINGS`."""
    kl = f"{result.kl:.4f}"
    if result.kl_standard_error is not None:
        kl += f" ± {result.kl_standard_error:.4f}"
    return [
        kl,
        f"{result.top1_agreement:.1%}",
        f"{result.perplexity:.2f}",
        f"{result.mean_refined:.2f}",
        f"{result.cpu_bytes_per_token / 1e6:.1f}",
    ]


def _candidate_row(candidate: Candidate) -> list[str]:
    row = [
        f"{candidate.exponent:g}",
        f"{candidate.profile.default_refine:g}",
        f"{candidate.profile.decode_factor:g}",
        f"{candidate.refined.prefill:.2f}",
        f"{candidate.refined.decode:.2f}",
        f"{candidate.kl.prefill:.4f}",
        f"{candidate.kl.decode:.4f}",
    ]
    if candidate.times is not None:
        row += [f"{candidate.times.ttft_s:.3g}", f"{candidate.times.tpot_s:.3g}"]
    return row
