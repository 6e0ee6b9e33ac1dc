// The activations, as `ACTIVATIONS` and `gated_by` in plain_torch.py have them.

// x times the sigmoid of `inner`.
INLINE Lanes times_sigmoid(Lanes x, Lanes inner) { return x / (1.f + power_of_two(clamp(inner * -LOG2_E, 100))); }

INLINE Lanes activated(Activation activation, Lanes x) {
  switch (activation) {
    case Activation::SILU: return times_sigmoid(x, x);
    case Activation::GELU: return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x));
    case Activation::EXACT_GELU: {  // to within 3e-5
      const Lanes square = clamp(x * x, 50);
      return times_sigmoid(x, x * (1.59501577f + square * (0.0740112920f - 0.000703033577f * square)));
    }
    case Activation::SIGMOID: return times_sigmoid(splat(1), x);
    default: return x;
  }
}

INLINE Lanes gated_by(Activation activation, Lanes gate, Lanes x) {
  if (activation != Activation::CLAMPED_SWIGLU) return activated(activation, gate) * x;
  gate = -larger(splat(-7), -gate);
  return times_sigmoid(gate, 1.702f * gate) * (clamp(x, 7) + 1.f);
}
