"""The JSON of requests and replies, for the OpenAPI document. No request is parsed with these, for speed."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from opserve_kernels._api import DATATYPES


class Schema(BaseModel):
    model_config = ConfigDict(protected_namespaces=())


class Error(Schema):
    error: str
    code: str


class Tensor(Schema):
    name: str
    datatype: str = Field(description=f"One of {', '.join(DATATYPES)}.")
    shape: list[int]
    data: list[Any] = Field([], description="The values, unless they follow the JSON in binary.")
    parameters: dict[str, Any] = {}


class WantedOutput(Schema):
    name: str
    parameters: dict[str, Any] = {}


class PipelineStep(Schema):
    name: str
    op: str | None = None
    table: str | None = None
    model: str | None = None
    version: str | None = None
    args: dict[str, Any] = {}


class Pipeline(Schema):
    steps: list[PipelineStep]
    outputs: dict[str, str] = {}


class InferenceRequest(Schema):
    id: str | None = None
    inputs: list[Tensor] = []
    outputs: list[WantedOutput] = []
    parameters: dict[str, Any] = {}


class PipelineRequest(InferenceRequest):
    pipeline: Pipeline


class InferenceReply(Schema):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[Tensor]
    parameters: dict[str, Any]


class ServerMetadata(Schema):
    name: str
    version: str
    extensions: list[str]
    instance: str = Field(description="It is new with each start.")


class Liveness(Schema):
    live: bool


class Readiness(Schema):
    ready: bool


class OpTensor(Schema):
    name: str
    datatypes: list[str]
    optional: bool


class OpParameter(Schema):
    name: str
    type: str
    default: Any
    required: bool
    doc: str


class OpDescription(Schema):
    name: str
    doc: str
    in_place: bool
    aliases: list[str]
    tensors: list[OpTensor]
    parameters: list[OpParameter]
    outputs: list[str]
    example: dict[str, Any]


class OpList(Schema):
    ops: list[OpDescription]


class ModelList(Schema):
    models: list[str]


class TensorMetadata(Schema):
    name: str
    datatype: str
    shape: list[int]
    parameters: dict[str, Any] = {}


class ModelMetadata(Schema):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    parameters: dict[str, Any] = {}


class ModelReadiness(Readiness):
    name: str


class ModelConfig(Schema):
    """Triton's model configuration."""

    model_config = ConfigDict(extra="allow")
    name: str
    platform: str
    max_batch_size: int


class ModelStatistics(Schema):
    name: str
    version: str
    last_inference: int
    inference_count: int
    execution_count: int
    inference_stats: dict[str, dict[str, int]]
    batch_stats: list[dict[str, Any]]
    memory_usage: list[Any]


class StatisticsList(Schema):
    model_stats: list[ModelStatistics]


class IndexRequest(Schema):
    ready: bool = False


class IndexEntry(Schema):
    name: str
    version: str
    state: Literal["READY", "UNAVAILABLE"]
    reason: str


class Warnings(Schema):
    warnings: list[str] = []


class ResidentTensor(TensorMetadata):
    version: int
    file: str | None = None
    key: str | None = None


class ResidentList(Schema):
    tensors: list[ResidentTensor]


class Column(Schema):
    datatype: str
    shape: list[int] = Field([], description="The shape of one row's value, or [-1] for a list of texts.")
    nullable: bool = False


class NewColumns(Schema):
    columns: dict[str, Column]


class IndexSettings(Schema):
    metric: str = "dot"
    recall: float = 0.95


class IndexDescription(IndexSettings):
    state: Literal["building", "ready", "failed"]
    rows: int
    bytes: int
    measured_recall: float
    lists: int | None = None
    probes: int | None = None
    candidates: int | None = None
    error: str | None = None


class TableRecords(Schema):
    records: list[dict[str, Any]]


class PageOfRecords(TableRecords):
    next: int | str | None = Field(description="The `after` of the next page, or null after the last.")


class TableVersion(Schema):
    version: int


class TableSchema(NewColumns):
    key_datatype: str = "INT64"


class TableDescription(TableSchema):
    name: str
    rows: int
    bytes: int = Field(description="What the table and its indexes take of the memory budget.")
    version: int
    indexes: dict[str, IndexDescription] = {}


class TableList(Schema):
    tables: list[TableDescription]


class Cluster(Schema):
    shards: list[dict[str, Any]]


class OpenAIErrorDetail(Schema):
    message: str
    type: str
    param: str | None
    code: str


class OpenAIError(Schema):
    error: OpenAIErrorDetail


class Embedding(Schema):
    object: str
    index: int
    embedding: list[float] | str


class EmbeddingList(Schema):
    object: str
    model: str
    data: list[Embedding]
    usage: dict[str, int]


class RankedDocument(Schema):
    index: int
    relevance_score: float
    document: dict[str, str] = {}


class Ranking(Schema):
    model: str
    results: list[RankedDocument]
    usage: dict[str, int]


class Predictions(Schema):
    predictions: list[Any] = []
    outputs: Any = None


class TextModel(Schema):
    id: str
    object: str
    created: int
    owned_by: str


class TextModelList(Schema):
    object: str
    data: list[TextModel]
