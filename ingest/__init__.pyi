from .answers import parse_answer as parse_answer
from .options import IngestOptions as IngestOptions
from .pipeline import ingest as ingest
