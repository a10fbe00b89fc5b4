import gc
import weakref

from rankscope_sanitizer.memory.capture.cycles import Unnamed


class Record:
    pass


class AllBut:
    def __init__(self, *objects):
        self.ids = set(map(id, objects))

    def __contains__(self, key):
        return key not in self.ids


def test_a_search_names_a_cycle_and_leaves_none_of_its_own():
    record, bystander = Record(), Record()
    record.family = [record]
    gc.disable()
    try:
        unnamed = Unnamed(AllBut(record, vars(record), record.family, bystander))
        assert unnamed.cycle_above(record) == "Record -> list -> Record"
        references = weakref.ref(unnamed), weakref.ref(bystander)
        del unnamed, bystander
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
