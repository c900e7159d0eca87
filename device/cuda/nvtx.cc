#include <remat/device/marks.h>

#include <nvtx3/nvToolsExt.h>

namespace remat::internal {

void push_nvtx_range(const std::string& text, bool is_recomputation) {
  nvtxEventAttributes_t range{};
  range.version = NVTX_VERSION;
  range.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  range.colorType = NVTX_COLOR_ARGB;
  range.color = is_recomputation ? 0xFFD55E00 : 0xFF0072B2;
  range.messageType = NVTX_MESSAGE_TYPE_ASCII;
  range.message.ascii = text.c_str();
  nvtxRangePushEx(&range);
}

void pop_nvtx_range() { nvtxRangePop(); }

}  // namespace remat::internal
