from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class V1CompletionsRequest(_message.Message):
    __slots__ = ("stream", "prompt", "tokens", "timeout_microseconds", "max_tokens", "max_total_tokens", "min_tokens", "min_total_tokens", "n", "num_beams", "length_penalty", "early_stopping", "no_repeat_ngram", "encoder_no_repeat_ngram", "repetition_penalty", "temperature", "top_k", "top_p", "stop", "stop_tokens", "seed", "token_index_to_replace", "embedding_to_replace", "beam_search_type", "beam_compat_pre_normalization", "beam_compat_no_post_normalization", "bad_words", "bad_word_tokens", "encoder_repetition_penalty", "eos_token", "include_output_logits", "include_output_logprobs", "forced_output_tokens", "frequency_penalty", "presence_penalty", "model", "response_format", "soft_prompts", "position_ids", "generation_offset")
    class BeamSearchType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DETERMINISTIC: _ClassVar[V1CompletionsRequest.BeamSearchType]
        STOCHASTIC: _ClassVar[V1CompletionsRequest.BeamSearchType]
        NAIVE_SAMPLING: _ClassVar[V1CompletionsRequest.BeamSearchType]
    DETERMINISTIC: V1CompletionsRequest.BeamSearchType
    STOCHASTIC: V1CompletionsRequest.BeamSearchType
    NAIVE_SAMPLING: V1CompletionsRequest.BeamSearchType
    class TokenSequence(_message.Message):
        __slots__ = ("tokens",)
        TOKENS_FIELD_NUMBER: _ClassVar[int]
        tokens: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, tokens: _Optional[_Iterable[int]] = ...) -> None: ...
    STREAM_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MICROSECONDS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    NUM_BEAMS_FIELD_NUMBER: _ClassVar[int]
    LENGTH_PENALTY_FIELD_NUMBER: _ClassVar[int]
    EARLY_STOPPING_FIELD_NUMBER: _ClassVar[int]
    NO_REPEAT_NGRAM_FIELD_NUMBER: _ClassVar[int]
    ENCODER_NO_REPEAT_NGRAM_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TOKEN_INDEX_TO_REPLACE_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_TO_REPLACE_FIELD_NUMBER: _ClassVar[int]
    BEAM_SEARCH_TYPE_FIELD_NUMBER: _ClassVar[int]
    BEAM_COMPAT_PRE_NORMALIZATION_FIELD_NUMBER: _ClassVar[int]
    BEAM_COMPAT_NO_POST_NORMALIZATION_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    BAD_WORD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ENCODER_REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_OUTPUT_LOGITS_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_OUTPUT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FORCED_OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FORMAT_FIELD_NUMBER: _ClassVar[int]
    SOFT_PROMPTS_FIELD_NUMBER: _ClassVar[int]
    POSITION_IDS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_OFFSET_FIELD_NUMBER: _ClassVar[int]
    stream: bool
    prompt: str
    tokens: _containers.RepeatedScalarFieldContainer[int]
    timeout_microseconds: int
    max_tokens: int
    max_total_tokens: int
    min_tokens: int
    min_total_tokens: int
    n: int
    num_beams: int
    length_penalty: float
    early_stopping: bool
    no_repeat_ngram: int
    encoder_no_repeat_ngram: int
    repetition_penalty: float
    temperature: float
    top_k: int
    top_p: float
    stop: _containers.RepeatedScalarFieldContainer[str]
    stop_tokens: _containers.RepeatedCompositeFieldContainer[V1CompletionsRequest.TokenSequence]
    seed: _containers.RepeatedScalarFieldContainer[int]
    token_index_to_replace: _containers.RepeatedScalarFieldContainer[int]
    embedding_to_replace: _containers.RepeatedScalarFieldContainer[float]
    beam_search_type: V1CompletionsRequest.BeamSearchType
    beam_compat_pre_normalization: bool
    beam_compat_no_post_normalization: bool
    bad_words: _containers.RepeatedScalarFieldContainer[str]
    bad_word_tokens: _containers.RepeatedCompositeFieldContainer[V1CompletionsRequest.TokenSequence]
    encoder_repetition_penalty: float
    eos_token: _containers.RepeatedScalarFieldContainer[int]
    include_output_logits: bool
    include_output_logprobs: bool
    forced_output_tokens: _containers.RepeatedScalarFieldContainer[int]
    frequency_penalty: float
    presence_penalty: float
    model: str
    response_format: ResponseFormat
    soft_prompts: _containers.RepeatedCompositeFieldContainer[SoftPrompt]
    position_ids: _containers.RepeatedScalarFieldContainer[int]
    generation_offset: int
    def __init__(self, stream: _Optional[bool] = ..., prompt: _Optional[str] = ..., tokens: _Optional[_Iterable[int]] = ..., timeout_microseconds: _Optional[int] = ..., max_tokens: _Optional[int] = ..., max_total_tokens: _Optional[int] = ..., min_tokens: _Optional[int] = ..., min_total_tokens: _Optional[int] = ..., n: _Optional[int] = ..., num_beams: _Optional[int] = ..., length_penalty: _Optional[float] = ..., early_stopping: _Optional[bool] = ..., no_repeat_ngram: _Optional[int] = ..., encoder_no_repeat_ngram: _Optional[int] = ..., repetition_penalty: _Optional[float] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., stop: _Optional[_Iterable[str]] = ..., stop_tokens: _Optional[_Iterable[_Union[V1CompletionsRequest.TokenSequence, _Mapping]]] = ..., seed: _Optional[_Iterable[int]] = ..., token_index_to_replace: _Optional[_Iterable[int]] = ..., embedding_to_replace: _Optional[_Iterable[float]] = ..., beam_search_type: _Optional[_Union[V1CompletionsRequest.BeamSearchType, str]] = ..., beam_compat_pre_normalization: _Optional[bool] = ..., beam_compat_no_post_normalization: _Optional[bool] = ..., bad_words: _Optional[_Iterable[str]] = ..., bad_word_tokens: _Optional[_Iterable[_Union[V1CompletionsRequest.TokenSequence, _Mapping]]] = ..., encoder_repetition_penalty: _Optional[float] = ..., eos_token: _Optional[_Iterable[int]] = ..., include_output_logits: _Optional[bool] = ..., include_output_logprobs: _Optional[bool] = ..., forced_output_tokens: _Optional[_Iterable[int]] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., model: _Optional[str] = ..., response_format: _Optional[_Union[ResponseFormat, _Mapping]] = ..., soft_prompts: _Optional[_Iterable[_Union[SoftPrompt, _Mapping]]] = ..., position_ids: _Optional[_Iterable[int]] = ..., generation_offset: _Optional[int] = ...) -> None: ...

class SoftPrompt(_message.Message):
    __slots__ = ("token_index_start", "token_index_end", "embeddings", "id")
    TOKEN_INDEX_START_FIELD_NUMBER: _ClassVar[int]
    TOKEN_INDEX_END_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    token_index_start: int
    token_index_end: int
    embeddings: _containers.RepeatedScalarFieldContainer[float]
    id: int
    def __init__(self, token_index_start: _Optional[int] = ..., token_index_end: _Optional[int] = ..., embeddings: _Optional[_Iterable[float]] = ..., id: _Optional[int] = ...) -> None: ...

class ResponseFormat(_message.Message):
    __slots__ = ("type", "schema")
    class Type(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        text: _ClassVar[ResponseFormat.Type]
        json_object: _ClassVar[ResponseFormat.Type]
        regex: _ClassVar[ResponseFormat.Type]
    text: ResponseFormat.Type
    json_object: ResponseFormat.Type
    regex: ResponseFormat.Type
    TYPE_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    type: ResponseFormat.Type
    schema: str
    def __init__(self, type: _Optional[_Union[ResponseFormat.Type, str]] = ..., schema: _Optional[str] = ...) -> None: ...

class V1CompletionsResponse(_message.Message):
    __slots__ = ("event", "token", "text", "soft_prompt_ids", "index", "logprob", "logits", "finish_reason", "seed", "score", "prompt_tokens", "completion_tokens")
    class Event(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        TOKEN_SAMPLED: _ClassVar[V1CompletionsResponse.Event]
        COMPLETE: _ClassVar[V1CompletionsResponse.Event]
    TOKEN_SAMPLED: V1CompletionsResponse.Event
    COMPLETE: V1CompletionsResponse.Event
    EVENT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SOFT_PROMPT_IDS_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    event: V1CompletionsResponse.Event
    token: _containers.RepeatedScalarFieldContainer[int]
    text: str
    soft_prompt_ids: _containers.RepeatedScalarFieldContainer[int]
    index: int
    logprob: float
    logits: _containers.RepeatedScalarFieldContainer[float]
    finish_reason: str
    seed: int
    score: float
    prompt_tokens: int
    completion_tokens: int
    def __init__(self, event: _Optional[_Union[V1CompletionsResponse.Event, str]] = ..., token: _Optional[_Iterable[int]] = ..., text: _Optional[str] = ..., soft_prompt_ids: _Optional[_Iterable[int]] = ..., index: _Optional[int] = ..., logprob: _Optional[float] = ..., logits: _Optional[_Iterable[float]] = ..., finish_reason: _Optional[str] = ..., seed: _Optional[int] = ..., score: _Optional[float] = ..., prompt_tokens: _Optional[int] = ..., completion_tokens: _Optional[int] = ...) -> None: ...

class V1ChatCompletionsRequest(_message.Message):
    __slots__ = ("messages", "model", "frequency_penalty", "logit_bias", "min_tokens", "max_tokens", "n", "presence_penalty", "stop", "stream", "temperature", "top_p", "timeout_microseconds", "logprobs", "top_logprobs", "top_k", "repetition_penalty", "seed", "eos_token", "tools", "response_format", "tool_choice", "parallel_tool_calls")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MICROSECONDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FORMAT_FIELD_NUMBER: _ClassVar[int]
    TOOL_CHOICE_FIELD_NUMBER: _ClassVar[int]
    PARALLEL_TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    messages: _containers.RepeatedCompositeFieldContainer[Message]
    model: str
    frequency_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    min_tokens: int
    max_tokens: int
    n: int
    presence_penalty: float
    stop: _containers.RepeatedScalarFieldContainer[str]
    stream: bool
    temperature: float
    top_p: float
    timeout_microseconds: int
    logprobs: bool
    top_logprobs: int
    top_k: int
    repetition_penalty: float
    seed: _containers.RepeatedScalarFieldContainer[int]
    eos_token: _containers.RepeatedScalarFieldContainer[int]
    tools: _containers.RepeatedCompositeFieldContainer[Tool]
    response_format: ResponseFormat
    tool_choice: _struct_pb2.Value
    parallel_tool_calls: bool
    def __init__(self, messages: _Optional[_Iterable[_Union[Message, _Mapping]]] = ..., model: _Optional[str] = ..., frequency_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., min_tokens: _Optional[int] = ..., max_tokens: _Optional[int] = ..., n: _Optional[int] = ..., presence_penalty: _Optional[float] = ..., stop: _Optional[_Iterable[str]] = ..., stream: _Optional[bool] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., timeout_microseconds: _Optional[int] = ..., logprobs: _Optional[bool] = ..., top_logprobs: _Optional[int] = ..., top_k: _Optional[int] = ..., repetition_penalty: _Optional[float] = ..., seed: _Optional[_Iterable[int]] = ..., eos_token: _Optional[_Iterable[int]] = ..., tools: _Optional[_Iterable[_Union[Tool, _Mapping]]] = ..., response_format: _Optional[_Union[ResponseFormat, _Mapping]] = ..., tool_choice: _Optional[_Union[_struct_pb2.Value, _Mapping]] = ..., parallel_tool_calls: _Optional[bool] = ...) -> None: ...

class Message(_message.Message):
    __slots__ = ("content", "role", "name", "tool_call_id", "tool_calls")
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALL_ID_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    content: str
    role: str
    name: str
    tool_call_id: str
    tool_calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    def __init__(self, content: _Optional[str] = ..., role: _Optional[str] = ..., name: _Optional[str] = ..., tool_call_id: _Optional[str] = ..., tool_calls: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ...) -> None: ...

class ToolCall(_message.Message):
    __slots__ = ("id", "type", "function")
    class Function(_message.Message):
        __slots__ = ("name", "arguments")
        NAME_FIELD_NUMBER: _ClassVar[int]
        ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
        name: str
        arguments: str
        def __init__(self, name: _Optional[str] = ..., arguments: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    id: str
    type: str
    function: ToolCall.Function
    def __init__(self, id: _Optional[str] = ..., type: _Optional[str] = ..., function: _Optional[_Union[ToolCall.Function, _Mapping]] = ...) -> None: ...

class Tool(_message.Message):
    __slots__ = ("type", "function")
    class Function(_message.Message):
        __slots__ = ("name", "description", "parameters")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
        PARAMETERS_FIELD_NUMBER: _ClassVar[int]
        name: str
        description: str
        parameters: _struct_pb2.Struct
        def __init__(self, name: _Optional[str] = ..., description: _Optional[str] = ..., parameters: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ...) -> None: ...
    TYPE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    type: str
    function: Tool.Function
    def __init__(self, type: _Optional[str] = ..., function: _Optional[_Union[Tool.Function, _Mapping]] = ...) -> None: ...
