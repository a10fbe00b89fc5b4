from rankscope.core.capture.source import Source
from rankscope_flight_recorder.capture.c10d.groups import Groups


class Scopes(Source):
    name = "scopes"
    description = "record_function scopes, and when collectives start and end on the CPU"
    uses_torch_abi = True

    def start(self) -> None:
        from rankscope._native import capture

        capture.start_user_scopes()
        self.on_stop(capture.stop_user_scopes)
        if "collectives" in self.session.sources:
            self.session.kept(Groups).log.retire_unobserved()
