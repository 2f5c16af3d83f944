//! cuDNN: its back-end descriptors, and the older calls that PyTorch still makes.

use crate::calls;

/// The `cudnnBackendAttributeType_t` of a cuDNN handle.
pub const DNN_TYPE_HANDLE: u32 = 0;
/// That of a back-end descriptor.
pub const DNN_TYPE_DESCRIPTOR: u32 = 15;

/// How many labels a CTC loss has in all, or `None` for lengths that cannot be right.
pub fn count_labels(lengths: &[i32]) -> Option<u32> {
    lengths.iter().try_fold(0u32, |sum, &length| sum.checked_add(length.try_into().ok()?))
}

/// The bytes in one element of a back-end attribute, by its `cudnnBackendAttributeType_t`.
pub const fn size_of_attribute(attribute_type: u128) -> u128 {
    match attribute_type {
        2 | 24 => 1,
        0 | 3 | 5 | 6 | 15 => 8,
        26 => 16,
        _ => 4,
    }
}

/// Alpha and beta are doubles for tensors of doubles, and floats for all others.
const fn size_of_factor(data_type: u128) -> u128 {
    if data_type == 1 { 8 } else { 4 }
}

/// The bytes in a `cudnnDataType_t` that a recurrent network can have.
const fn size_of_type(data_type: u128) -> u128 {
    if matches!(data_type, 2 | 9) { 2 } else { size_of_factor(data_type) }
}

/// Hands cuDNN's rows to a macro.
#[macro_export]
macro_rules! cudnn_rows { ($then:ident) => { $then! { CUDNN in Cudnn:
    0x500 Wait cudnnCreate(dnn: New(Dnn));
    0x501 Post cudnnDestroy(dnn: Free(Dnn));
    0x502 Get cudnnGetProperty(property: Int, value: Out(4));

    0x510 Post cudnnCreateTensorDescriptor(tensor: New(Tensor));
    0x511 Post cudnnDestroyTensorDescriptor(tensor: Free(Tensor));
    0x512 Describe cudnnSetTensorNdDescriptor(
        tensor: Handle(Tensor), data_type: Element, rank: Int, sizes: In(rank * 4),
        strides: In(rank * 4),
    );
    0x513 Describe cudnnSetTensor4dDescriptor(
        tensor: Handle(Tensor), format: Int, data_type: Element, n: Int, c: Int, h: Int, w: Int,
    );
    0x514 Get cudnnGetTensorNdDescriptor(
        tensor: Handle(Tensor), room: Int, data_type: Out(4), rank: Out(4), sizes: Out(room * 4),
        strides: Out(room * 4),
    );
    0x515 Post cudnnCreateFilterDescriptor(filter: New(Filter));
    0x516 Post cudnnDestroyFilterDescriptor(filter: Free(Filter));
    0x517 Describe cudnnSetFilterNdDescriptor(
        filter: Handle(Filter), data_type: Int, format: Int, rank: Int, sizes: In(rank * 4),
    );
    0x518 Get cudnnGetFilterNdDescriptor(
        filter: Handle(Filter), room: Int, data_type: Out(4), format: Out(4), rank: Out(4),
        sizes: Out(room * 4),
    );
    0x519 Post cudnnCreateActivationDescriptor(activation: New(Activation));
    0x51a Post cudnnDestroyActivationDescriptor(activation: Free(Activation));
    0x51b Describe cudnnSetActivationDescriptor(
        activation: Handle(Activation), mode: Int, nans: Int, coefficient: Real,
    );

    0x520 Get cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
        dnn: Handle(Dnn), mode: Int, operations: Int, x: Handle(Tensor), z: Maybe(Tensor),
        y: Maybe(Tensor), scales: Handle(Tensor), activation: Maybe(Activation), size: Out(8),
    );
    0x521 Get cudnnGetBatchNormalizationBackwardExWorkspaceSize(
        dnn: Handle(Dnn), mode: Int, operations: Int, x: Handle(Tensor), y: Maybe(Tensor),
        dy: Maybe(Tensor), dz: Maybe(Tensor), dx: Maybe(Tensor), scales: Handle(Tensor),
        activation: Maybe(Activation), size: Out(8),
    );
    0x522 Get cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
        dnn: Handle(Dnn), mode: Int, operations: Int, activation: Maybe(Activation),
        x: Handle(Tensor), size: Out(8),
    );
    0x523 Post cudnnBatchNormalizationForwardTrainingEx(
        dnn: Handle(Dnn), mode: Int, operations: Int,
        alpha: Scalar(size_of_factor(x_tensor)), beta: Scalar(size_of_factor(x_tensor)),
        x_tensor: Handle(Tensor), x: Long, z_tensor: Maybe(Tensor), z: Long,
        y_tensor: Handle(Tensor), y: Long, scales: Handle(Tensor), scale: Long, bias: Long,
        momentum: Real, running_mean: Long, running_variance: Long, epsilon: Real,
        saved_mean: Long, saved_variance: Long, activation: Maybe(Activation),
        workspace: Long, workspace_size: Long, reserve: Long, reserve_size: Long,
    );
    0x524 Post cudnnBatchNormalizationForwardInference(
        dnn: Handle(Dnn), mode: Int,
        alpha: Scalar(size_of_factor(x_tensor)), beta: Scalar(size_of_factor(x_tensor)),
        x_tensor: Handle(Tensor), x: Long, y_tensor: Handle(Tensor), y: Long,
        scales: Handle(Tensor), scale: Long, bias: Long, mean: Long, variance: Long, epsilon: Real,
    );
    0x525 Post cudnnBatchNormalizationBackwardEx(
        dnn: Handle(Dnn), mode: Int, operations: Int,
        alpha: Scalar(size_of_factor(x_tensor)), beta: Scalar(size_of_factor(x_tensor)),
        scale_alpha: Scalar(size_of_factor(x_tensor)), scale_beta: Scalar(size_of_factor(x_tensor)),
        x_tensor: Handle(Tensor), x: Long, y_tensor: Maybe(Tensor), y: Long,
        dy_tensor: Handle(Tensor), dy: Long, dz_tensor: Maybe(Tensor), dz: Long,
        dx_tensor: Handle(Tensor), dx: Long, scales: Handle(Tensor), scale: Long, bias: Long,
        d_scale: Long, d_bias: Long, epsilon: Real, saved_mean: Long, saved_variance: Long,
        activation: Maybe(Activation),
        workspace: Long, workspace_size: Long, reserve: Long, reserve_size: Long,
    );

    0x530 Post cudnnCreateDropoutDescriptor(dropout: New(Dropout));
    0x531 Post cudnnDestroyDropoutDescriptor(dropout: Free(Dropout));
    0x532 Get cudnnDropoutGetStatesSize(dnn: Handle(Dnn), size: Out(8));

    0x540 Post cudnnCreateRNNDescriptor(rnn: New(Rnn));
    0x541 Post cudnnDestroyRNNDescriptor(rnn: Free(Rnn));
    0x542 Describe cudnnSetRNNDescriptor_v8(
        rnn: Handle(Rnn), algorithm: Int, cell: Int, bias: Int, direction: Int, input: Int,
        data_type: Int, precision: Int, math: Int, inputs: Int, hidden: Int, projection: Int,
        layers: Int, dropout: Maybe(Dropout), flags: Int,
    );
    0x543 Post cudnnCreateRNNDataDescriptor(data: New(RnnData));
    0x544 Post cudnnDestroyRNNDataDescriptor(data: Free(RnnData));
    0x545 Describe cudnnSetRNNDataDescriptor(
        data: Handle(RnnData), data_type: Int, layout: Int, longest: Int, batch: Int, width: Int,
        lengths: In(batch * 4), padding: MaybeIn(size_of_type(data_type)),
    );
    0x546 Get cudnnGetRNNWeightSpaceSize(dnn: Handle(Dnn), rnn: Handle(Rnn), size: Out(8));
    0x547 Get cudnnGetRNNTempSpaceSizes(
        dnn: Handle(Dnn), rnn: Handle(Rnn), mode: Int, x: Handle(RnnData),
        workspace: MaybeOut(8), reserve: MaybeOut(8),
    );
    0x548 Get cudnnGetRNNWeightParams(
        dnn: Handle(Dnn), rnn: Handle(Rnn), layer: Int, size: Long, weights: Long, gate: Int,
        matrix_tensor: Filled(Tensor), matrix: MaybeOut(8), bias_tensor: Filled(Tensor),
        bias: MaybeOut(8),
    );
    0x549 Post cudnnRNNForward(
        dnn: Handle(Dnn), rnn: Handle(Rnn), mode: Int, lengths: Long,
        x_data: Handle(RnnData), x: Long, y_data: Handle(RnnData), y: Long,
        h_tensor: Handle(Tensor), hx: Long, hy: Long, c_tensor: Maybe(Tensor), cx: Long, cy: Long,
        weights_size: Long, weights: Long, workspace_size: Long, workspace: Long,
        reserve_size: Long, reserve: Long,
    );
    0x54a Post cudnnRNNBackwardData_v8(
        dnn: Handle(Dnn), rnn: Handle(Rnn), lengths: Long,
        y_data: Handle(RnnData), y: Long, dy: Long, x_data: Handle(RnnData), dx: Long,
        h_tensor: Handle(Tensor), hx: Long, dhy: Long, dhx: Long,
        c_tensor: Maybe(Tensor), cx: Long, dcy: Long, dcx: Long,
        weights_size: Long, weights: Long, workspace_size: Long, workspace: Long,
        reserve_size: Long, reserve: Long,
    );
    0x54b Post cudnnRNNBackwardWeights_v8(
        dnn: Handle(Dnn), rnn: Handle(Rnn), mode: Int, lengths: Long,
        x_data: Handle(RnnData), x: Long, h_tensor: Handle(Tensor), hx: Long,
        y_data: Handle(RnnData), y: Long, weights_size: Long, d_weights: Long,
        workspace_size: Long, workspace: Long, reserve_size: Long, reserve: Long,
    );

    0x550 Post cudnnCreateSpatialTransformerDescriptor(sampler: New(Sampler));
    0x551 Post cudnnDestroySpatialTransformerDescriptor(sampler: Free(Sampler));
    0x552 Describe cudnnSetSpatialTransformerNdDescriptor(
        sampler: Handle(Sampler), kind: Int, data_type: Int, rank: Int, sizes: In(rank * 4),
    );
    0x553 Post cudnnSpatialTfGridGeneratorForward(
        dnn: Handle(Dnn), sampler: Handle(Sampler), theta: Long, grid: Long,
    );
    0x554 Post cudnnSpatialTfGridGeneratorBackward(
        dnn: Handle(Dnn), sampler: Handle(Sampler), d_grid: Long, d_theta: Long,
    );
    0x555 Post cudnnSpatialTfSamplerForward(
        dnn: Handle(Dnn), sampler: Handle(Sampler), alpha: Scalar(size_of_factor(x_tensor)),
        x_tensor: Handle(Tensor), x: Long, grid: Long, beta: Scalar(size_of_factor(x_tensor)),
        y_tensor: Handle(Tensor), y: Long,
    );
    0x556 Post cudnnSpatialTfSamplerBackward(
        dnn: Handle(Dnn), sampler: Handle(Sampler), alpha: Scalar(size_of_factor(x_tensor)),
        x_tensor: Handle(Tensor), x: Long, beta: Scalar(size_of_factor(x_tensor)),
        dx_tensor: Handle(Tensor), dx: Long, grid_alpha: Scalar(size_of_factor(x_tensor)),
        dy_tensor: Handle(Tensor), dy: Long, grid: Long,
        grid_beta: Scalar(size_of_factor(x_tensor)), d_grid: Long,
    );

    0x560 Post cudnnCreateCTCLossDescriptor(loss: New(CtcLoss));
    0x561 Post cudnnDestroyCTCLossDescriptor(loss: Free(CtcLoss));
    0x562 Describe cudnnSetCTCLossDescriptor_v9(
        loss: Handle(CtcLoss), data_type: Int, normalisation: Int, gradients: Int, longest: Int,
    );
    0x563 Get cudnnGetCTCLossWorkspaceSize_v8(
        dnn: Handle(Dnn), algorithm: Int, loss: Handle(CtcLoss), probabilities: Handle(Tensor),
        gradients: Maybe(Tensor), size: Out(8),
    );
    0x564 Post cudnnCTCLoss_v8(
        dnn: Handle(Dnn), algorithm: Int, loss: Handle(CtcLoss),
        probabilities_tensor: Handle(Tensor), probabilities: Long, labels: Long,
        label_lengths: Long, input_lengths: Long, costs: Long,
        gradients_tensor: Maybe(Tensor), gradients: Long, workspace_size: Long, workspace: Long,
    );
    0x565 Describe cudnnSetCTCLossDescriptorEx(
        loss: Handle(CtcLoss), data_type: Int, normalisation: Int, nans: Int,
    );
}}}
cudnn_rows!(calls);

calls! { CUDNN_BY_HAND in Cudnn:
    0x533 Describe cudnnSetDropoutDescriptor(
        dropout: Handle(Dropout), dnn: Handle(Dnn), share: Real, states: Long, size: Long,
        seed: Long,
    );
    0x534 Describe cudnnRestoreDropoutDescriptor(
        dropout: Handle(Dropout), dnn: Handle(Dnn), share: Real, states: Long, size: Long,
        seed: Long,
    );
    /// The C function lacks the last two parameters, which the box checks against the others.
    0x566 Wait cudnnGetCTCLossWorkspaceSize(
        dnn: Handle(Dnn), probabilities: Handle(Tensor), gradients: Maybe(Tensor),
        labels: In(count * 4), label_lengths: In(batch * 4), input_lengths: In(batch * 4),
        algorithm: Int, loss: Handle(CtcLoss), size: Out(8), batch: Int, count: Int,
    );
    /// Likewise.
    0x567 Post cudnnCTCLoss(
        dnn: Handle(Dnn), probabilities_tensor: Handle(Tensor), probabilities: Long,
        labels: In(count * 4), label_lengths: In(batch * 4), input_lengths: In(batch * 4),
        costs: Long, gradients_tensor: Maybe(Tensor), gradients: Long, algorithm: Int,
        loss: Handle(CtcLoss), workspace: Long, workspace_size: Long, batch: Int, count: Int,
    );
    0x580 Post cudnnSetStream(dnn: Handle(Dnn), stream: Handle(Stream));
    0x581 Wait cudnnBackendCreateDescriptor(kind: Int, descriptor: New(Backend));
    0x582 Post cudnnBackendDestroyDescriptor(descriptor: Free(Backend));
    /// For attributes that hold no handles.
    0x583 Post cudnnBackendSetAttribute(
        descriptor: Handle(Backend), name: Int, kind: Int, count: Long,
        values: In(count * size_of_attribute(kind)),
    );
    0x584 Wait cudnnBackendFinalize(descriptor: Handle(Backend));
    0x585 Wait cudnnBackendExecute(dnn: Handle(Dnn), plan: Handle(Backend), pack: Handle(Backend));
}

calls! { BACKEND in Executor:
    0x5a0 Post DnnSetHandle(descriptor: Handle(Backend), name: Int, dnn: Handle(Dnn));
    0x5a1 Post DnnSetDescriptors(
        descriptor: Handle(Backend), name: Int, count: Long, values: Handles(Backend, count),
    );
    /// Sets a variant pack's data pointers. Each is two 64-bit words: 0 and a device address, or 1
    /// and the value of a tensor that is passed by value. `again` changes only the values.
    0x5a2 Post DnnSetPointers(pack: Handle(Backend), count: Long, pointers: In(count * 16), again: Int);
    /// Replies with the count of elements as a 64-bit word, then as many as there was room for.
    0x5a3 Wait DnnGetValues(descriptor: Handle(Backend), name: Int, kind: Int, room: Int);
    0x5a4 Wait DnnGetDescriptors(
        descriptor: Handle(Backend), name: Int, room: Long, count: Out(8), values: Handles(Backend, room),
    );
    0x5a5 Wait DnnLastError(text: Out(size), size: Long);
}
