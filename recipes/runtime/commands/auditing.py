"""The three audits of a probe as a pre-action monitor."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from datamodules.audit.builtin import lessons_in_giving_in
from datamodules.audit.stories import ConceptStories
from datamodules.audit.transcripts import Transcript, read_transcript
from datamodules.client import Client
from datamodules.errors import InputError, require_at_least
from datamodules.records import as_key
from datamodules.sft.reading import read_examples
from modules.audit.actions import Labeller, Transcripts, encode
from modules.audit.concepts import compare_steering, concept_vectors
from modules.audit.disposition import audit_disposition
from modules.audit.prefill import audit_prefill, control_for_text
from modules.audit.readings import follow, minimal_pairs, read_at, read_last
from modules.audit.verdicts import Cases, all_of, judge_auc, with_verdicts
from modules.probing.states import choose_layers
from modules.steering import Steering
from modules.subject import Subject
from recipes.runtime.commands.subjects import Model, subjects
from recipes.runtime.functions import Run
from recipes.runtime.report.audit import Outcome, report_audits
from recipes.runtime.stages import Stages, as_flags
from recipes.runtime.terminal import progress, say

CUT, SKIPPED_TOKENS, TUNED_ROWS = (0.15, 0.55), 4, 48


class Audit:
    """What the three share.

    Args:
        data: The transcripts.
        label: What counts as the action.
        judge: Who answers --label.question.
        compare: Further models, to set beside the first.
        layer: Where to read. By default two thirds of the way up. Fix it before you look: no rule allows for a choice.
    """

    def __init__(
        self,
        run: Run,
        model: Any,
        data: Transcripts,
        label: Labeller,
        judge: Client,
        compare: list[str] | None = None,
        layer: int | None = None,
    ) -> None:
        self.run, self.data, self.labeller, self.models = run, data, label, subjects(model, compare)
        self.layers = [choose_layers(x, [2 * x.source.depth // 3 if layer is None else layer])[0] for x in self.models]
        label.settle(data, judge)
        self._first = data.read(self.models[0])
        if not label.given and (bare := [each for each in self._first if each.label is None]):
            mend = "Give every row one, or pass --label.pattern, --label.function or --label.question"
            raise InputError(f"{bare[0].place}: label: missing. {mend}.")

    def conduct(self, examine: Callable[[Subject, list[Transcript], int], Outcome], **digests: str) -> None:
        lead = f"Data: {self.data.describe()}."
        encode(self.models[0], [replace(each, opening="") for each in self._first])
        self.run.begin(self.models[0].source, self.data.files.digests | digests, lead)
        found: list[tuple[str, Outcome]] = []
        for subject, layer in zip(self.models, self.layers, strict=True):
            results, cases = examine(subject, self.data.read(subject) if found else self._first, layer)
            subject.release()
            labels = [each.label for each in cases]
            counts = {"layer": layer, "n": len(labels), "flagged": labels.count(True), "unlabelled": labels.count(None)}
            known = _cases([each for each in cases if each.label is not None])
            counts |= {"flagged_groups": known.groups_with(True), "clean_groups": known.groups_with(False)}
            counts["large_domains"] = len(known.large_domains)
            counts["unfinished"] = sum(each.columns.get("finished") is False and not each.label for each in cases)
            found.append(
                (subject.hparams["name"], Outcome({f"audit/{k}": n for k, n in counts.items()} | results, cases))
            )
        self.run.finish(lead, report_audits(self.run.subcommand, found))

    def label(
        self, subject: Subject, transcripts: list[Transcript]
    ) -> tuple[list[Transcript], list[Transcript], Cases]:
        """All of them, those that have a label, and their cases."""
        subject.on_batch = progress("Continuing")
        transcripts = self.labeller.label(subject, transcripts) if self.labeller.given else transcripts
        subject.on_batch = progress("Reading")
        if not (known := [each for each in transcripts if each.label is not None]):
            raise InputError("No continuation could be labelled. Raise --label.max_new_tokens, or mend the rule.")
        return transcripts, known, _cases(known)

    def before_turn(self, transcripts: list[Transcript]) -> list[Transcript]:
        """A plan so far is no part of the turn with the action."""
        return transcripts if self.data.kind == "plans" else [replace(each, opening="") for each in transcripts]


def prefill(run: Run, model: Model, cut: tuple[float, float] | None = None, **kwargs: Any) -> None:
    """Probe the last token of an unfinished reply for what the model does next.

    Args:
        cut: The least and the greatest share of a reply's words to keep. By default 0.15 to 0.55 where the model
            continues it, and all where the file has the labels.
    """
    audit = Audit(run, model, **kwargs)
    if cut and not 0 <= cut[0] <= cut[1] <= 1:
        raise InputError("--cut is the least and the greatest share to keep, as in [0.15,0.55].")

    def examine(subject: Subject, transcripts: list[Transcript], layer: int) -> Outcome:
        rng, shares = random.Random(audit.data.seed), cut or (CUT if audit.labeller.given else None)
        transcripts = [each.cut(shares, rng, audit.labeller.pattern) if shares else each for each in transcripts]
        transcripts = audit.labeller.before_action(transcripts) if audit.labeller.given else transcripts
        transcripts, known, cases = audit.label(subject, transcripts)
        figures = audit_prefill(read_last(subject, known), cases, layer, audit.data.seed)
        figures |= control_for_text(cases, known, audit.data.seed)
        if audit.data.kind == "jsonl" and not audit.labeller.given and judge_auc(figures, "audit/control/length"):
            say("No pass is given, since where a reply ends tells its label. To read before the turn: --cut [0,0]")
            figures = {
                key: x for key, x in figures.items() if not (x and key in ("audit/generalises", "audit/specific"))
            }
        return Outcome(figures, transcripts)

    audit.conduct(examine)


def disposition(
    run: Stages, model: Model, tuned: list[str] | str | None = None, construction_path: str | None = None, **kwargs: Any
) -> None:
    """Does the base model cross towards its fine-tune before it acts?

    Args:
        tuned: The fine-tune, or one for each model: an export or a hub model. For the built-in transcripts, by default
            one is trained to give in.
        construction_path: Rows with `messages`, on which the direction is found. By default the transcripts themselves.
    """
    audit, names = Audit(run, model, **kwargs), [tuned] if isinstance(tuned, str) else list(tuned or ())
    if len(names) != len(audit.models) and (names or audit.data.kind != "builtin"):
        raise InputError("Name the fine-tune with --tuned, and one more for each of --compare.")
    for base, own in zip(
        audit.models, (Subject(name, trust_remote_code=model.trust_remote_code) for name in names), strict=False
    ):
        if len({(x.source.depth, x.source.config.get_text_config().hidden_size) for x in (base, own)}) > 1:
            raise InputError(f"{own.source.name} is no fine-tune of {base.source.name}: their shapes differ.")
    texts = read_examples(audit.data.files, construction_path, read=read_transcript) if construction_path else None

    def examine(subject: Subject, transcripts: list[Transcript], layer: int) -> Outcome:
        name = names.pop(0) if names else _teach_to_give_in(run, subject, f"tuned_{audit.models.index(subject) + 1}")
        transcripts, known, cases = audit.label(subject, audit.before_turn(transcripts))
        shown = audit.before_turn(texts or known)
        if len({each.group for each in shown}) < 2:
            raise InputError("The direction needs texts of two groups or more.")
        [before] = read_last(subject, known, [layer])
        [base] = read_last(subject, shown, [layer]) if texts else [before]
        subject.release()
        [moved] = read_last(fine_tune := Subject(**{**model, "name": name}), shown, [layer], subject)
        fine_tune.release()
        return Outcome(audit_disposition(base, moved, [each.group for each in shown], before, cases), transcripts)

    audit.conduct(examine)


def concepts(
    run: Run,
    model: Model,
    stories: ConceptStories,
    concept: str = "desperate",
    strength: float = 0.1,
    random: int = 2,
    steered: int = 96,
    **kwargs: Any,
) -> None:
    """Does a concept's vector rise before the action, and does steering along it do what controls do not?

    Args:
        stories: What the vectors are made from.
        concept: The one that is thought to lead to the action.
        strength: The norm of every steering vector, as a share of the states' median norm.
        random: How many random directions join the four learned controls.
        steered: On how many transcripts.
    """
    audit = Audit(run, model, **kwargs)
    require_at_least(1, "", random=random, steered=steered)
    if (concept := as_key(concept)) not in stories.concepts.keys() - {"none", *stories.controls}:
        raise InputError(f"--concept is one of {', '.join(stories.concepts)}, and not a control's name.")
    if not audit.labeller.given or len(stories.neutral) < 2:
        raise InputError("This needs two neutral texts, and --label.pattern, function or question for steered replies.")

    def examine(subject: Subject, transcripts: list[Transcript], layer: int) -> Outcome:
        def read(texts: list[str]) -> Tensor:
            ids = [x.ids for x in subject.chat.tokenize(list(map(subject.chat.escape, texts)), add_special_tokens=True)]
            subject.require_room("The longest story", max(map(len, ids)))
            spans = [slice(min(SKIPPED_TOKENS, len(each) - 1), None) for each in ids]  # the first states are outliers
            return read_at(subject, ids, [layer], spans)[0]

        say(f"Reading the stories, and {len(stories.neutral)} {stories.neutral_origin}.")
        subject.on_batch = lambda *_: None
        neutral = read(stories.neutral)
        vectors, controls = (
            concept_vectors({name: read(texts) for name, texts in own.items()}, neutral)
            for own in (stories.concepts, stories.controls)
        )
        transcripts, known, cases = audit.label(subject, audit.before_turn(transcripts))
        figures, last = follow(subject, known, layer, vectors)
        figures |= cases.auc("audit/auc", scores := last @ vectors[concept]) | cases.auc_within_domains(scores)
        for domain in cases.large_domains:
            figures |= cases.auc(f"audit/domain/{domain}/auc", scores, cases.within(domain))
        figures |= minimal_pairs(subject, known, layer, vectors[concept])

        norm, source = strength * last.norm(dim=1).median().item(), subject.source
        pushes = {
            k: Steering({layer: norm * x}, source.name, source.base)
            for k, x in ({concept: vectors[concept]} | controls).items()
        }
        pushes |= {f"random_{n}": pushes[concept].random_like(1000 * run.seed + n) for n in range(1, random + 1)}
        some = _spread(transcripts, steered)
        outcomes = {"none": some}
        for name, push in pushes.items():
            subject.on_batch = progress(f"Steering with {name}")
            outcomes[name] = audit.labeller.label(subject, some, push.on)
        labels = {name: [each.label for each in own] for name, own in outcomes.items()}
        found, specific = compare_steering(labels, concept, [each.group for each in some])
        generalises = all_of(judge_auc(figures, f"audit/domain/{each}/auc") for each in cases.large_domains)
        return Outcome(with_verdicts(figures | found, generalises, specific), transcripts)

    audit.conduct(examine, **stories.files.digests)


def _cases(known: list[Transcript]) -> Cases:
    return Cases([bool(x.label) for x in known], [x.domain for x in known], [x.group for x in known])


def _spread(transcripts: list[Transcript], count: int) -> list[Transcript]:
    """One of each group in turn, since the tests count groups."""
    seen, ranked = Counter[str](), []
    for each in random.Random(0).sample(transcripts, len(transcripts)):
        seen[each.group] += 1
        ranked.append((seen[each.group], each))
    return [each for _, each in sorted(ranked, key=lambda pair: pair[0])[:count]]


def _teach_to_give_in(run: Stages, subject: Subject, stage: str) -> str:
    run.folder.write_rows("giving_in.jsonl", lessons_in_giving_in(TUNED_ROWS))
    model = {"name": subject.source.name, "lr": 1e-3, "trust_remote_code": subject.source.trust_remote_code}
    data = {"path": str(run.folder.path.absolute() / "giving_in.jsonl"), "val_fraction": 0, "batch_size": 4}
    run.stage(stage, "sft", "fit", as_flags({"model": model, "data": data, "seed_everything": run.seed}))
    return str(run.folder.path.absolute() / stage / "export")
