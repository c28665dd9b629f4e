"""Reads the advice that a conversion prints, as a user would copy it into a job."""

import json
import re

_SETTING = re.compile(r'(\w+)=("[^"]*"|\w+)')


def _parse_settings(lines):
    settings = {}
    for name, text in _SETTING.findall(" ".join(lines)):
        if text in ("True", "False"):
            settings[name] = text == "True"
        elif text.isdigit() or text.startswith('"'):
            settings[name] = json.loads(text)
        else:
            settings[name] = text
    return settings


def trainer_arguments(report):
    return _parse_settings(line for line in report.next_steps if "model's config" not in line)


def model_settings(report):
    return _parse_settings(line for line in report.next_steps if "model's config" in line)


def warnings_of(report):
    return [notice for notice in report.notices if notice.startswith("warning")]
