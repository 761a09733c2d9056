from .api.atlas import atlas as atlas
from .api.clean import clean as clean
from .api.corrections import adopt_correction as adopt_correction
from .api.crossval import crossval as crossval
from .api.demo import demo as demo
from .api.evaluate import evaluate as evaluate
from .api.export import export as export
from .api.ingest import ingest as ingest
from .api.plan import plan as plan
from .api.results import Results as Results
from .api.segment import segment as segment
from .api.status import status as status
from .api.train import train as train
from .cohorts import Cohort as Cohort
from .cohorts import Subject as Subject
from .cohorts import read_cohort as read_cohort
from .errors import ChunksegError as ChunksegError
from .errors import UsageError as UsageError
from .evaluation.statistics import summarise as summarise
from .features import Feature as Feature
from .models.model import Model as Model
from .models.recipe import Recipe as Recipe
from .models.recipe_io import read_recipe as read_recipe

__version__: str
