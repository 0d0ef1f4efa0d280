from .distributions import EmpiricalMixture, GaussianMixture, SoftmaxMixture
