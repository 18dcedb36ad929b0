// One kernel per tensor operation, as a tensor library has them. Every tensor lies in the one
// buffer `m`, and `out`, `a` and `b` are offsets into it. A matrix of activations has a row per
// feature and a column per sequence. Each of `n` work-items writes one element, in a row `r` and
// a column `c` of `columns`.
#define OPERATION(name, ...)                                                                 \
    kernel void name(global float *m, int out, int a, int b, int n, int columns, int inner) { \
        int i = get_global_id(0), r = i / columns, c = i % columns;                           \
        global const float *x = m + a, *y = m + b;                                            \
        float sum = 0;                                                                        \
        if (i < n) { __VA_ARGS__; }                                                           \
    }
#define RESULT m[out + i]
#define SUM(term) for (int k = 0; k < inner; k++) sum += (term)

OPERATION(nothing, )
OPERATION(zero, RESULT = 0)
OPERATION(add, RESULT = x[i] + y[i])
OPERATION(add_bias, RESULT = x[i] + y[r])
OPERATION(multiply, RESULT = x[i] * y[i])
OPERATION(sigmoid, RESULT = 1 / (1 + exp(-x[i])))
OPERATION(squash, RESULT = tanh(x[i]))
OPERATION(lookup, RESULT = x[(int)y[c] * WIDTH + r])
OPERATION(product, SUM(x[r * inner + k] * y[k * columns + c]); RESULT = sum)
OPERATION(last_step, RESULT = x[(int)y[c] * n + i])
OPERATION(log_softmax, float top = x[c]; for (int k = 1; k < inner; k++) top = max(top, x[k * columns + c]);
          SUM(exp(x[k * columns + c] - top)); RESULT = x[i] - top - log(sum))
OPERATION(nll, SUM(x[(int)y[k] * inner + k]); RESULT = -sum / inner)

// Backward. In a slope, `x` is the gradient from above and `y` the forward result.
OPERATION(loss_slope, RESULT = (exp(x[i]) - (r == (int)y[c])) / columns)
OPERATION(sigmoid_slope, RESULT = x[i] * y[i] * (1 - y[i]))
OPERATION(squash_slope, RESULT = x[i] * (1 - y[i] * y[i]))
OPERATION(if_last, RESULT = (int)y[c] == inner ? x[i] : 0)
OPERATION(product_transposed, SUM(x[k * (n / columns) + r] * y[k * columns + c]); RESULT = sum)
OPERATION(add_outer, SUM(x[r * inner + k] * y[c * inner + k]); RESULT += sum)
OPERATION(add_row_sums, SUM(x[i * inner + k]); RESULT += sum)
OPERATION(add_lookups, SUM((int)y[k] == r ? x[c * inner + k] : 0); RESULT += sum)
OPERATION(descend, RESULT -= RATE * x[i])
