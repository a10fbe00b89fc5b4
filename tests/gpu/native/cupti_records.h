// The records that this version of CUPTI writes.
#pragma once

#include <cupti.h>

#if CUPTI_API_VERSION >= 130000
using RealKernel = CUpti_ActivityKernel10;
#else
using RealKernel = CUpti_ActivityKernel9;
#endif
using RealCopy = CUpti_ActivityMemcpy6;
using RealPeerCopy = CUpti_ActivityMemcpyPtoP4;
using RealMemset = CUpti_ActivityMemset4;
using RealCall = CUpti_ActivityAPI;
using RealSync = CUpti_ActivitySynchronization2;
