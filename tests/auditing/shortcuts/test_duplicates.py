from types import SimpleNamespace

from deepshap.auditing.shortcuts import Estimate, duplicates
from deepshap.auditing.shortcuts.candidates import Candidate


class Images:
    get_label = str

    def __len__(self):
        return 300


def create_proven(title, class_index, members, strength, specificity):
    members = dict.fromkeys(members)
    candidate = Candidate("pattern", Images(), class_index, None, members, title, "", specificity)
    estimate = Estimate(strength, strength / 2, strength * 2)
    trial = SimpleNamespace(candidate=candidate, strength=estimate, is_proven=True)
    return duplicates.TestedCandidate([trial])


def test_the_classes_that_a_common_mark_attracts_are_not_findings_of_their_own():
    text = create_proven("text", None, range(150), 0.2, "exact")
    attracted = [create_proven("region", c, range(c, c + 6), 0.7, "generic") for c in (10, 30)]
    unrelated = create_proven("region", 5, range(147, 153), 0.4, "generic")
    selected = duplicates.remove_duplicates([*attracted, text, unrelated], covers_each_model=False)
    assert selected == [text, unrelated]
