"""The one fusion pass, for every recipe: a site and its neighbours become one product."""
