"""The saved format, and the folders that hold it."""

from probjax._storage.contents import Contents
from probjax._storage.locations import locate
from probjax._storage.manifest import MismatchError, encode, read_best, read_item, read_manifest
from probjax._storage.saving import load, save
from probjax._storage.settings import MADE_BY, differing_setting, longer_schedules, settings_of
from probjax._storage.store import Store
