"""Shell completion. The script is static, so pressing Tab starts no Python."""

import argparse

SHELLS = ("bash", "zsh", "fish")
_FILE_NAMES = ("PATH", "FILE", "BEFORE", "AFTER", "-- COMMAND...")


class PrintCompletion(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, _: object, shell: object, option: object = None
    ) -> None:
        import shtab

        kinds = {"DIR": shtab.DIRECTORY, **dict.fromkeys(_FILE_NAMES, shtab.FILE)}
        for argument in _arguments_of(parser):
            if argument.metavar in kinds:
                argument.complete = kinds[argument.metavar]  # type: ignore[attr-defined]
        print(shtab.complete(parser, str(shell)))
        parser.exit()


def _arguments_of(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    commands = next(one.choices for one in parser._actions if isinstance(one.choices, dict))
    return [argument for command in commands.values() for argument in command._actions]
