from recipes.anneal import AnnealRecipe

if __name__ == "__main__":
    AnnealRecipe.main()
