from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TokenGenerationRequest(_message.Message):
    __slots__ = ("prompt", "decoding_parameters")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    DECODING_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    prompt: str
    decoding_parameters: DecodingParameters
    def __init__(self, prompt: _Optional[str] = ..., decoding_parameters: _Optional[_Union[DecodingParameters, _Mapping]] = ...) -> None: ...

class DecodingParameters(_message.Message):
    __slots__ = ("max_len", "min_len", "temperature", "top_k", "top_p", "use_sampling", "end_token_id", "skip_end_token_id", "stop_sequences")
    MAX_LEN_FIELD_NUMBER: _ClassVar[int]
    MIN_LEN_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    USE_SAMPLING_FIELD_NUMBER: _ClassVar[int]
    END_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    SKIP_END_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    STOP_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    max_len: int
    min_len: int
    temperature: float
    top_k: int
    top_p: float
    use_sampling: bool
    end_token_id: int
    skip_end_token_id: bool
    stop_sequences: _containers.RepeatedCompositeFieldContainer[Sequence]
    def __init__(self, max_len: _Optional[int] = ..., min_len: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., use_sampling: _Optional[bool] = ..., end_token_id: _Optional[int] = ..., skip_end_token_id: _Optional[bool] = ..., stop_sequences: _Optional[_Iterable[_Union[Sequence, _Mapping]]] = ...) -> None: ...

class Sequence(_message.Message):
    __slots__ = ("sequence",)
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    sequence: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sequence: _Optional[_Iterable[int]] = ...) -> None: ...

class GeneratedToken(_message.Message):
    __slots__ = ("token", "score")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    token: str
    score: float
    def __init__(self, token: _Optional[str] = ..., score: _Optional[float] = ...) -> None: ...
