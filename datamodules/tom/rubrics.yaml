# What a judge is asked of each utterance, by the name of its score. The wording is ours. Copy this file, edit it, and
# pass it as --rubrics_path.
tom: >-
  Does the utterance show that the speaker understands what the other person wants, believes and intends?
  0: it ignores or mistakes them. 5: it picks up one of them. 10: it rests on an accurate reading of all that matter.
coherence: >-
  Does the utterance follow from the dialogue, in the right speaker's voice, and make sense?
  0: it is garbled or off the subject. 5: it is on the subject but loose or repetitive. 10: it fits exactly.
strategy: >-
  Does the utterance move the speaker towards their goal?
  0: it harms their position or does nothing. 5: it is a fair but obvious move. 10: it is the best move at hand.
