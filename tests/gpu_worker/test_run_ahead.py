from rapidmoe.gpu_worker.run_ahead import run_ahead
from rapidmoe.protocols.steps import Counts, Outcome, PageCopy, SampleRequest, SamplingParams, Segment


def test_each_token_is_fed_back_until_the_blanks_run_out_or_it_ends_the_answer():
    def count_up(segments):
        passes.append([(each.start, *each.tokens, each.preceding_tokens, bool(each.page_copy)) for each in segments])
        return [Outcome(Counts(refined=2), tokens=[each.tokens[0] + 1]) for each in segments]

    passes, request = [], SampleRequest(SamplingParams(end_tokens=[22]))
    blanks = {"draft_count": 2, "runs_ahead": True, "page_copy": PageCopy(1, 0)}
    segments = [Segment([first, 0, 0], 5, [0], 1, 0, request, **blanks) for first in (10, 20)]
    outcomes = run_ahead(segments, count_up)
    assert [(outcome.tokens, outcome.counts.refined) for outcome in outcomes] == [([11, 12, 13], 6), ([21, 22], 4)]
    assert passes == [
        [(5, 10, [], True), (5, 20, [], True)],
        [(6, 11, [10], False), (6, 21, [20], False)],
        [(7, 12, [10, 11], False)],
    ]
    assert segments[1].filled(outcomes[1]).tokens == [20, 21]
