"""What `rapidmoe eval` and `rapidmoe calibrate` print."""

from collections.abc import Sequence

from msgspec.structs import replace

from rapidmoe.protocols.printing import table
from rapidmoe.quality.calibrate import Candidate
from rapidmoe.quality.evaluate import DIAL, Evaluation, Result


def dial_results(evaluation: Evaluation) -> list[Result]:
    """Where both phases give the same figures, one result stands for both."""
    results = [result for result in evaluation.results if result.policy == DIAL]
    return [
        result
        for prefill, decode in zip(results[::2], results[1::2], strict=True)
        for result in (
            [replace(prefill, phase="both")] if replace(decode, phase="prefill") == prefill else [prefill, decode]
        )
    ]


def partly_refined(evaluation: Evaluation) -> list[Result]:
    """The dial's results in which layers differ."""
    return [result for result in dial_results(evaluation) if len(set(result.refined_by_layer)) > 1]


def evaluation_tables(evaluation: Evaluation) -> str:
    def cells(result: Result) -> list[str]:
        return [
            f"{result.kl:.4f}" + ("" if result.kl_standard_error is None else f" ± {result.kl_standard_error:.4f}"),
            f"{result.top1_agreement:.1%}",
            f"{result.perplexity:.2f}",
            f"{result.mean_refined:.2f}",
            f"{result.cpu_bytes_per_token / 1e6:.1f}",
        ]

    heads = ["KL", "Same top token", "Perplexity", "Mean refined", "CPU MB a token"]
    parts = [
        f"{evaluation.text}: {evaluation.windows} windows of {evaluation.window_tokens} tokens. "
        f"The source's perplexity is {evaluation.source_perplexity:.2f}."
        + (
            ""
            if evaluation.source_kl is None
            else f" KL is from the reference; the source's is {evaluation.source_kl:.4f}."
        ),
        table(
            ["Bundle", "R", "Phase", *heads],
            ([each.bundle, f"{each.refine:g}", each.phase, *cells(each)] for each in dial_results(evaluation)),
        ),
    ]
    if others := [result for result in evaluation.results if result.policy != DIAL]:
        rows = ([each.bundle, each.policy, *cells(each), f"{each.second_half_kl:.4f}"] for each in others)
        parts += [
            f"Policies at R = {others[0].refine:g}. Each window's first half is prefill, and its second half decode.",
            table(["Bundle", "Policy", *heads, "KL of decode"], rows),
        ]
    if shown := partly_refined(evaluation):
        by_layer = enumerate(zip(*(each.refined_by_layer for each in shown), strict=True))
        parts += [
            "Mean refined in each MoE layer, by bundle, R and phase.",
            table(
                ["MoE layer", *(f"{each.bundle} {each.refine:g} {each.phase}" for each in shown)],
                ([str(layer), *(f"{refined:.2f}" for refined in row)] for layer, row in by_layer),
            ),
        ]
    return "\n\n".join(parts)


def candidate_table(candidates: Sequence[Candidate]) -> str:
    heads = ["KL exponent", "R", "Decode factor", "Prefill refined", "Decode refined", "Prefill KL", "Decode KL"]
    return table(
        heads + (["Estimated TTFT, s", "Estimated TPOT, s"] if candidates[0].seconds else []),
        (
            [
                f"{each.exponent:g}",
                f"{each.profile.default_refine:g}",
                f"{each.profile.decode_factor:g}",
                *(f"{refined:.2f}" for refined in each.refined),
                *(f"{kl:.4f}" for kl in each.kl),
                *(f"{seconds:.3g}" for seconds in each.seconds or ()),
            ]
            for each in candidates
        ),
    )
