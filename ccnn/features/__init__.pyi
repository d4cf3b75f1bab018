from .fourier import fourier_moments as fourier_moments
from .polynomials import legendre as legendre
from .polynomials import legendre_path as legendre_path
from .signatures import ito_lift as ito_lift
from .signatures import signature_words as signature_words
