"""A model that speaks in numbers, and a small GSM8K whose right answers are what transformers makes it say."""

import json
import random

import tokenizers
import transformers

from ci.models import agreement, checkpoints

NAME, QUESTIONS, SHOTS, ANSWER_TOKENS = "numbers", 8, 3, 3


def write(folder, gsm8k):
    """`gsm8k` is the harness's own task file. Its prompt, filters and metric stay; the data and the length change."""
    model = checkpoints.published(folder / "model", "deepseek-v2-lite", heads=2)
    words = ["<s>", "</s>", *map(str, range(2, checkpoints.SIZES["vocab_size"]))]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "2"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(model)

    draw = random.Random(0).choices
    shots = [{"question": " ".join(draw(words[3:], k=4)), "answer": f"#### {shot + 10}"} for shot in range(SHOTS)]
    preamble = "".join("Question: {question}\nAnswer: {answer}\n\n".format(**shot) for shot in shots)
    reference, questions = agreement.load_reference(model), []
    for _ in range(QUESTIONS):
        question = " ".join(draw(words[3:], k=6))
        prompt = tokenizer(f"{preamble}Question: {question}\nAnswer:", return_tensors="pt").input_ids
        answer = reference.generate(prompt, max_new_tokens=ANSWER_TOKENS, do_sample=False)[0, -1]
        questions.append({"question": question, "answer": f"#### {tokenizer.decode(answer)}"})
    questions[-1]["answer"] = "#### 9999"  # No model gets them all.

    files = {"train": shots, "test": questions}
    for split, rows in files.items():
        (folder / f"{split}.json").write_text(json.dumps(rows))
    task = {
        "include": str(gsm8k),
        "task": NAME,
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {split: str(folder / f"{split}.json") for split in files}},
        "fewshot_config": {"sampler": "first_n"},
        "generation_kwargs": {"until": ["Question:"], "do_sample": False, "max_gen_toks": ANSWER_TOKENS},
    }
    (folder / f"{NAME}.yaml").write_text(json.dumps(task))
    return model
