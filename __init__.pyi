from .api import Lake as Lake
from .api import open_lake as open_lake
from .errors import DamagedLakeError as DamagedLakeError
from .errors import LakectlError as LakectlError
