"""Where each function is in the OrtApi table of onnxruntime_c_api.h. The table only ever grows at its end."""

from enum import IntEnum

API_VERSION = 24
INVALID_ARGUMENT = 2


class Api(IntEnum):
    CreateStatus = 0
    GetErrorMessage = 2
    CreateEnv = 3
    CreateSession = 7
    Run = 9
    CreateSessionOptions = 10
    EnableProfiling = 14
    DisableMemPattern = 17
    SetSessionLogSeverityLevel = 22
    SetSessionGraphOptimizationLevel = 23
    SetIntraOpNumThreads = 24
    CreateCustomOpDomain = 26
    CustomOpDomain_Add = 27
    AddCustomOpDomain = 28
    CreateTensorWithDataAsOrtValue = 49
    GetTensorMutableData = 51
    CreateCpuMemoryInfo = 69
    KernelInfoGetAttribute_float = 85
    KernelInfoGetAttribute_int64 = 86
    KernelContext_GetInput = 90
    KernelContext_GetOutput = 91
    ReleaseStatus = 93
    ReleaseSession = 95
    ReleaseValue = 96
    ReleaseSessionOptions = 100
    AddSessionConfigEntry = 130
    KernelContext_ParallelFor = 274
    AddExternalInitializersFromFilesInMemory = 279
    GetTensorElementTypeAndShapeDataReference = 414
