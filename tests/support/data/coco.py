"""The COCO photographs in ../shared as conversations, which the oracle can read."""

import json

from tests.support.checkout import ROOT

FOLDER = ROOT.parent / "shared" / "data" / "coco-mini"
QUESTION = "Describe this picture in one sentence."


def save_as_messages(file, tidy=str.strip):
    """One for each caption. Some end in a space."""
    coco = json.loads((FOLDER / "captions.json").read_text(encoding="utf-8"))
    files = {image["id"]: FOLDER.resolve() / "images" / image["file_name"] for image in coco["images"]}
    with file.open("w", encoding="utf-8") as lines:
        for annotation in coco["annotations"]:
            turns = {"user": f"<image>{QUESTION}", "assistant": tidy(annotation["caption"])}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            row = {"messages": messages, "images": [str(files[annotation["image_id"]])]}
            lines.write(json.dumps(row) + "\n")
    return file
