#include "pending_copy.h"

#include "../kernels/runtime/capture.h"
#include "impl.h"

namespace flashgrad {

PendingCopy::PendingCopy(const Tensor& x) : values_(detail::allocate(x.shape(), x.dtype(), Device::cpu)) {
  detail::check_not_capturing("PendingCopy");
  if (x.device() == Device::cpu || x.numel() == 0) {
    detail::copy_values(values_, x);
    return;
  }
  const Tensor sent = detail::dense(x);
  const detail::View source = detail::view_of(sent);
  download_ = detail::cuda::start_download(source.data, source.bytes());
}

Tensor PendingCopy::get() {
  if (download_ != nullptr) download_->finish(detail::view_of(values_).data);
  download_ = nullptr;
  return values_;
}

}  // namespace flashgrad
