from rankscope.core.capture.source import Source


class Scopes(Source):
    name = "scopes"
    description = "record_function scopes, and when collectives start and end on the CPU"
    uses_torch_abi = True

    def start(self) -> None:
        from rankscope._native import capture

        capture.start_user_scopes()
        self.on_stop(capture.stop_user_scopes)


SOURCE = Scopes
